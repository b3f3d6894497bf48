"""The fields of other servers that have no meaning here: each is refused by name, or is safe to ignore."""

import logging
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from chiasm_core.errors import RequestError

log = logging.getLogger(__name__)

NAME = re.compile(r"[A-Za-z_][\w.-]{0,63}", re.ASCII)
MOST_NOTES = 1000
LLAMA_CPP_SAMPLERS = {"top_k": "k", "top_p": "p", "min_p": "m", "temperature": "t"}  # in its default order

noted: set[tuple[str, str]] = set()


def one_of(*neutral: object) -> Callable[[Any], bool]:
    return lambda value: value in neutral


def is_empty(value: Any) -> bool:
    return not value


def not_positive(value: Any) -> bool:
    return isinstance(value, int | float) and value <= 0


def is_usual_order(samplers: Any) -> bool:
    """They are a list of names or a string of letters. Those that we lack are off, or refused elsewhere."""
    if not isinstance(samplers, str | list):
        return False
    usual = list(LLAMA_CPP_SAMPLERS.values() if isinstance(samplers, str) else LLAMA_CPP_SAMPLERS)
    return [sampler for sampler in samplers if sampler in usual] == usual


@dataclass(frozen=True)
class Lacking:
    """A field that would change the reply, unless its value is a neutral one."""

    is_neutral: Callable[[Any], bool] = is_empty
    instead: str = "Leave it out."


OTHER_SAMPLERS = "Sample with `temperature`, `top_p`, `top_k` and `min_p`."
PENALTIES = "Send `repetition_penalty`, which covers the whole prompt and answer."
EFFORT = "Choose a `reasoning_effort`, and bound the whole with `max_tokens`."
SCORES = "Send `logprobs` and `top_logprobs`."
TOKENIZE = "/tokenize and /detokenize give tokens and their text."
IN_MESSAGES = "Put it in the conversation."

VLLM = {
    "add_special_tokens": Lacking(instead="The chat template writes them. /v1/completions takes this field."),
    "best_of": Lacking(one_of(1), "Send `n` and `logprobs`, and pick the best."),
    "chat_template": Lacking(instead="Start the server with --chat-template."),
    "documents": Lacking(instead=IN_MESSAGES),
    "echo": Lacking(instead="/v1/completions takes this field."),
    "enable_response_messages": Lacking(),
    "guided_whitespace_pattern": Lacking(),
    "logits_processors": Lacking(),
    "logprob_token_ids": Lacking(instead=SCORES),
    "previous_input_messages": Lacking(instead=IN_MESSAGES),
    "previous_response": Lacking(instead=IN_MESSAGES),
    "prompt_embeds": Lacking(),
    "repetition_detection": Lacking(),
    "return_prompt_text": Lacking(instead=TOKENIZE),
    "return_token_ids": Lacking(instead=TOKENIZE),
    "return_tokens_as_token_ids": Lacking(instead=TOKENIZE),
    "structural_tag": Lacking(instead="Send `tools` or a `grammar`."),
    "suffix": Lacking(),
    "thinking_token_budget": Lacking(one_of(-1), EFFORT),
    "truncate_prompt_tokens": Lacking(one_of(-1), "Shorten the prompt. /tokenize counts it."),
    "use_beam_search": Lacking(),
    "vllm_xargs": Lacking(),
    "watermarking": Lacking(),
}
LLAMA_CPP = {
    "adaptive_target": Lacking(lambda value: not_positive(value) and value != 0, OTHER_SAMPLERS),
    "chat_format": Lacking(),
    "chat_parser": Lacking(),
    "dry_multiplier": Lacking(instead=PENALTIES),
    "dynatemp_range": Lacking(not_positive, OTHER_SAMPLERS),
    "generation_prompt": Lacking(instead="Send `continue_final_message`."),
    "grammar_lazy": Lacking(),
    "image_data": Lacking(instead="Send an image as a part of a message."),
    "lora": Lacking(instead="Name an adapter of --lora in `model`."),
    "min_keep": Lacking(one_of(0, 1), OTHER_SAMPLERS),
    "mirostat": Lacking(instead=OTHER_SAMPLERS),
    "n_cmpl": Lacking(one_of(1), "Send `n`."),
    "n_indent": Lacking(),
    "n_probs": Lacking(instead=SCORES),
    "parse_special": Lacking(one_of(True)),
    "parse_tool_calls": Lacking(one_of(True)),
    "post_sampling_probs": Lacking(),
    "preserved_tokens": Lacking(instead="Send `skip_special_tokens: false`."),
    "reasoning_budget_tokens": Lacking(one_of(-1), EFFORT),
    "reasoning_format": Lacking(one_of("auto", "deepseek"), "A thought comes in `reasoning_content`."),
    "repeat_last_n": Lacking(one_of(64, -1, 0), PENALTIES),
    "response_fields": Lacking(),
    "return_tokens": Lacking(instead=TOKENIZE),
    "samplers": Lacking(is_usual_order),
    "t_max_predict_ms": Lacking(not_positive, "Send `max_tokens`."),
    "tfs_z": Lacking(one_of(1), OTHER_SAMPLERS),
    "thinking_budget_tokens": Lacking(one_of(-1), EFFORT),
    "top_n_sigma": Lacking(not_positive, OTHER_SAMPLERS),
    "typical_p": Lacking(one_of(1), OTHER_SAMPLERS),
    "with_pieces": Lacking(instead="Send `return_token_strs`."),
    "xtc_probability": Lacking(not_positive, OTHER_SAMPLERS),
}
OLLAMA_AND_SGLANG = {
    "custom_logit_processor": Lacking(),
    "images": Lacking(instead="Send an image as a part of a message."),
    "lora_path": Lacking(instead="Name an adapter of --lora in `model`."),
    "no_stop_trim": Lacking(instead="Send `include_stop_str_in_output`."),
    "options": Lacking(
        lambda value: isinstance(value, dict) and set(value) <= HARMLESS,
        "Send each of its fields beside `model`.",
    ),
    "raw": Lacking(instead="/v1/completions applies no chat template."),
    "stop_regex": Lacking(instead="Send `stop`."),
    "template": Lacking(instead="Start the server with --chat-template."),
}
LACKING = VLLM | LLAMA_CPP | OLLAMA_AND_SGLANG

# Fields that only some of our own routes take.
ELSEWHERE = "It belongs to another API than this route's."
OTHER_ROUTES = {
    **dict.fromkeys(["instructions", "system"], Lacking(instead="Send a system message.")),
    **dict.fromkeys(["conversation", "previous_response_id"], Lacking(instead=IN_MESSAGES)),
    **dict.fromkeys(
        ["logprobs", "output_config", "output_format", "tile_map", "tools"], Lacking(instead=ELSEWHERE)
    ),
    "n": Lacking(one_of(1), ELSEWHERE),
    "text": Lacking(lambda value: not (isinstance(value, dict) and value.get("format")), ELSEWHERE),
}

# These leave the answer as it is, or only tune something that is refused above.
IGNORED = {
    "OpenAI": """access_programs audio background_options context_management function_call image
        max_tool_calls metadata modalities moderation prediction prompt_cache_key prompt_cache_options
        prompt_cache_retention safety_identifier service_tier storage_routing store stream_options truncation
        user verbosity web_search_options""",
    "Anthropic": "diagnostics inference_geo speed",
    "vLLM": """ec_transfer_params guided_decoding_backend kv_transfer_params length_penalty priority
        request_id return_mm_kwargs return_token_offsets routed_experts_prompt_start session_id
        spaces_between_special_tokens stream_interval truncation_side""",
    "Ollama": "keep_alive num_batch num_ctx num_gpu num_keep num_thread use_mlock use_mmap",
    "llama.cpp": """adaptive_decay backend_sampling cache_prompt dry_allowed_length dry_base
        dry_penalty_last_n dry_sequence_breakers dynatemp_exponent grammar_triggers id_slot mirostat_eta
        mirostat_tau n_cache_reuse n_discard n_keep reasoning_budget_end_tag reasoning_budget_end_tags
        reasoning_budget_message reasoning_budget_start_tag reasoning_control return_progress
        sse_ping_interval timings_per_token verbose xtc_threshold""",
}
HARMLESS = {name for names in IGNORED.values() for name in names.split()}


def check_others(body: Mapping[str, Any], own: Collection[str]) -> None:
    """Goes through the fields of a body that are not its route's `own`."""
    for name, value in body.items():
        if name in own or name in HARMLESS or value is None:
            continue
        if not (lacking := LACKING.get(name) or OTHER_ROUTES.get(name)):
            note_once("Ignoring the field %s, which this route does not know.", name)
        elif not lacking.is_neutral(value):
            raise RequestError(
                f"this is not supported, and ignoring it would change the reply. {lacking.instead}",
                name,
                "unsupported_parameter",
            )


def note_once(message: str, name: str) -> None:
    """Logs something about a name. What does not look like one may be a user's text, and is left out."""
    note = message, name if NAME.fullmatch(name) else "(not shown)"
    if note not in noted and len(noted) < MOST_NOTES:
        noted.add(note)
        log.warning(*note)
