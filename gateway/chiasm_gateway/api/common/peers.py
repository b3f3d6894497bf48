"""Other servers' request fields that Chiasm does not implement. Each is refused, or is safe to ignore."""

import logging
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from chiasm_core.errors import RequestError

log = logging.getLogger(__name__)

FIELD_NAME = re.compile(r"[A-Za-z_][\w.-]{0,63}", re.ASCII)
MAX_WARNINGS = 1000
LLAMA_CPP_SAMPLERS = {"top_k": "k", "top_p": "p", "min_p": "m", "temperature": "t"}  # in its default order

warned: set[tuple[str, str]] = set()


def one_of(*neutral: object) -> Callable[[Any], bool]:
    return lambda value: value in neutral


def not_positive(value: Any) -> bool:
    return isinstance(value, int | float) and value <= 0


def is_default_order(samplers: Any) -> bool:
    """Whether llama.cpp's `samplers`, as names or as letters, has the four that we run in our order."""
    ours = list(LLAMA_CPP_SAMPLERS.values() if isinstance(samplers, str) else LLAMA_CPP_SAMPLERS)
    return isinstance(samplers, str | list) and [sampler for sampler in samplers if sampler in ours] == ours


@dataclass(frozen=True)
class Unsupported:
    """How to refuse a field that would change the reply, and which of its values would not."""

    advice: str = "Leave it out."
    is_neutral: Callable[[Any], bool] = lambda value: not value


OTHER_SAMPLERS = "Sample with `temperature`, `top_p`, `top_k` and `min_p`."
PENALTIES = "Send `repetition_penalty`, which covers the whole prompt and answer."
TOKENIZE = "/tokenize and /detokenize give tokens and their text."
ELSEWHERE = "It belongs to another API than this route's."
IN_MESSAGES = "Put it in the conversation."

# The fields of vLLM, llama.cpp, Ollama and SGLang. Those with the same treatment share a key.
PEER_FIELDS = {
    "chat_format chat_parser custom_logit_processor enable_response_messages grammar_lazy": Unsupported(),
    "guided_whitespace_pattern logits_processors n_indent post_sampling_probs prompt_embeds": Unsupported(),
    "repetition_detection response_fields suffix use_beam_search watermarking": Unsupported(),
    "add_special_tokens": Unsupported("The chat template writes them. /v1/completions takes this field."),
    "echo": Unsupported("/v1/completions takes this field."),
    "raw": Unsupported("/v1/completions applies no chat template."),
    "chat_template template": Unsupported("Start the server with --chat-template."),
    "documents previous_input_messages previous_response": Unsupported(IN_MESSAGES),
    "generation_prompt": Unsupported("Send `continue_final_message`."),
    "image_data images": Unsupported("Send an image as a part of a message."),
    "truncate_prompt_tokens": Unsupported("Shorten the prompt. /tokenize counts it.", one_of(-1)),
    "lora lora_path": Unsupported("Name an adapter of --lora in `model`."),
    "options": Unsupported(
        "Send each of its fields beside `model`.", lambda v: isinstance(v, dict) and set(v) <= HARMLESS
    ),
    "best_of": Unsupported("Send `n` and `logprobs`, and pick the best.", one_of(1)),
    "n_cmpl": Unsupported("Send `n`.", one_of(1)),
    "adaptive_target": Unsupported(OTHER_SAMPLERS, lambda value: not_positive(value) and value != 0),
    "dynatemp_range top_n_sigma xtc_probability": Unsupported(OTHER_SAMPLERS, not_positive),
    "min_keep": Unsupported(OTHER_SAMPLERS, one_of(0, 1)),
    "mirostat": Unsupported(OTHER_SAMPLERS),
    "tfs_z typical_p": Unsupported(OTHER_SAMPLERS, one_of(1)),
    "samplers": Unsupported(is_neutral=is_default_order),
    "dry_multiplier": Unsupported(PENALTIES),
    "repeat_last_n": Unsupported(PENALTIES, one_of(64, -1, 0)),
    "structural_tag": Unsupported("Send `tools` or a `grammar`."),
    "stop_regex": Unsupported("Send `stop`."),
    "no_stop_trim": Unsupported("Send `include_stop_str_in_output`."),
    "t_max_predict_ms": Unsupported("Send `max_tokens`.", not_positive),
    "reasoning_format": Unsupported("A thought comes in `reasoning_content`.", one_of("auto", "deepseek")),
    "parse_special parse_tool_calls": Unsupported(is_neutral=one_of(True)),
    "preserved_tokens": Unsupported("Send `skip_special_tokens: false`."),
    "logprob_token_ids n_probs": Unsupported("Send `logprobs` and `top_logprobs`."),
    "return_prompt_text return_token_ids return_tokens return_tokens_as_token_ids": Unsupported(TOKENIZE),
    "with_pieces": Unsupported("Send `return_token_strs`."),
}
# The fields that only some of Chiasm's own routes take.
ROUTE_FIELDS = {
    "instructions system": Unsupported("Send a system message."),
    "conversation previous_response_id": Unsupported(IN_MESSAGES),
    "logprobs output_config output_format tile_map tools": Unsupported(ELSEWHERE),
    "n": Unsupported(ELSEWHERE, one_of(1)),
    "text": Unsupported(ELSEWHERE, lambda value: not (isinstance(value, dict) and value.get("format"))),
}
UNSUPPORTED = {name: rule for names, rule in (PEER_FIELDS | ROUTE_FIELDS).items() for name in names.split()}

# Fields that do not change the answer, or that only tune a feature that is refused above.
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
        reasoning_budget_start_tag reasoning_control return_progress
        sse_ping_interval timings_per_token verbose xtc_threshold""",
}
HARMLESS: set[str] = {name for names in IGNORED.values() for name in names.split()}


def check_unknown_fields(body: Mapping[str, Any], known: Collection[str]) -> None:
    """Refuses or logs each field of a request that is not among the route's `known` ones."""
    for name, value in body.items():
        if name in known or name in HARMLESS or value is None:
            continue
        if name not in UNSUPPORTED:
            warn_once("Ignoring the field %s, which this route does not know.", name)
        elif not UNSUPPORTED[name].is_neutral(value):
            reason = (
                f"this is not supported, and ignoring it would change the reply. {UNSUPPORTED[name].advice}"
            )
            raise RequestError(reason, name, "unsupported_parameter")


def warn_once(message: str, name: str) -> None:
    """Logs a warning about a name, once. One that is no identifier may be a user's text, and is withheld."""
    warning = message, name if FIELD_NAME.fullmatch(name) else "(not shown)"
    if warning not in warned and len(warned) < MAX_WARNINGS:
        warned.add(warning)
        log.warning(*warning)
