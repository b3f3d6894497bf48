"""A request's hint: text that its answer is likely to repeat, from which the decoder drafts tokens.

The model never sees a hint, so a wrong one costs a little time and changes no token.
"""

import asyncio

from chiasm_core.tasks import together
from chiasm_gateway.conversation import Chat
from chiasm_gateway.media.pdf.renderer import PdfRenderer
from chiasm_gateway.media.preprocessing import PlannedImage
from chiasm_gateway.serving.model import Model

MAX_HINT_CHARACTERS = 2**18
MAX_PDFS = 4  # whose text is read, since each takes a job in the sandbox


async def hint_tokens(
    chat: Chat, images: list[PlannedImage], pdfs: PdfRenderer, model: Model, tenant: str
) -> list[int]:
    """The request's `prediction`, or else the text layers of its last few PDFs."""
    if chat.sampling.max_tokens <= 2:  # the first token comes from the prompt, and the last is never drafted
        return []
    if (text := chat.prediction) is None:
        files: dict[str, list[PlannedImage]] = {}
        for image in images:
            if image.render == pdfs.render:
                files.setdefault(image.file_digest, []).append(image)
        texts = await together(pdfs.text(pages, tenant) for pages in list(files.values())[-MAX_PDFS:])
        text = "\n".join(filter(None, texts))[-MAX_HINT_CHARACTERS:]
    if not text:
        return []
    # Control tokens are parsed as such, since some models write their markup in them.
    tokens = await asyncio.to_thread(model.prompter.tokenize, text[:MAX_HINT_CHARACTERS], False)
    return [token for token in tokens if token < model.vocabulary]
