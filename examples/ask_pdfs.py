"""Answers a question from a folder of PDFs: python examples/ask_pdfs.py FOLDER QUESTION

It embeds every page, finds those nearest the question, reranks them, and asks a chat model about the best.
docs/search.md starts the server, whose models are named `embed`, `rerank` and `chat`.
"""

import os
import sys
from pathlib import Path

import numpy as np
import openai
import pypdfium2

folder, question = Path(sys.argv[1]), sys.argv[2]
url = os.environ.get("CHIASM_URL", "http://127.0.0.1:8000")
client = openai.OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("CHIASM_API_KEY", "none"), timeout=3600)
BATCH, CANDIDATES, BEST = 16, 8, 2


def embed(inputs, input_type):
    reply = client.embeddings.create(model="embed", input=inputs, extra_body={"input_type": input_type})
    return [entry.embedding for entry in reply.data]


uploads, labels, pages = [], [], []
try:
    for path in sorted(path for path in folder.rglob("[!.]*") if path.suffix.lower() == ".pdf"):
        uploads.append(client.files.create(file=path, purpose="user_data").id)
        for number in range(1, len(pypdfium2.PdfDocument(path)) + 1):
            labels.append(f"{path.relative_to(folder)}, page {number}")
            pages.append({"type": "file", "file": {"file_id": uploads[-1], "pages": [number]}})
    if not pages:
        sys.exit(f"{folder} has no PDFs.")

    # The index. A real program would keep it, and the uploads, in a vector database.
    batches = [pages[first : first + BATCH] for first in range(0, len(pages), BATCH)]
    index = np.array([vector for batch in batches for vector in embed(batch, "document")])
    nearest = np.argsort(-index @ embed([question], "query")[0])[:CANDIDATES]

    body = {"model": "rerank", "query": question, "documents": [pages[n] for n in nearest], "top_n": BEST}
    results = client.post("/rerank", body=body, cast_to=object)["results"]
    best = [nearest[result["index"]] for result in results]
    for n, result in zip(best, results, strict=True):
        print(f"{result['relevance_score']:.3f}  {labels[n]}")

    content = [*(pages[n] for n in best), {"type": "text", "text": question}]
    messages = [{"role": "user", "content": content}]
    reply = client.chat.completions.create(model="chat", messages=messages, max_tokens=200, temperature=0)
    print(reply.choices[0].message.content)
finally:
    for upload in uploads:
        client.files.delete(upload)
