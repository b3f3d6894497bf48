"""Every flag of vLLM and llama.cpp that Chiasm recognises. docs/switching.md lists them all."""

from chiasm.peer_flags import values
from chiasm.peer_flags.kinds import Alias, Noted, PeerFlag, Refused

FROM_TEMPLATE = "the chat template decides this"
OWN_KERNELS = "the kernels are chosen for the device, and --no-kernels runs plain torch"
ADAPTERS = "every adapter in --lora is loaded, and --allowed-lora-path lets more load while serving"
LOGS = "see --log-level; prompts are never logged"
MEDIA_CACHE = "tiles are cached by their pixels; see --cache-bytes and --redis-url"
PER_REQUEST = "Send this with each request, or set its default with --override-generation-config"
TLS = "End TLS at a proxy in front of the server"

# Chiasm's own flags, for which the peers have other spellings or values.
SPELLINGS: list[PeerFlag] = [
    Alias("--max-model-len", "max_model_len", values.count),
    Alias("--allowed-origins", "allowed_origins", values.json_array),
    Alias("--generation-config", "generation_config", values.renaming(vllm="none")),
    Alias("--load-format", "load_format", values.renaming(safetensors="auto", mistral="auto")),
    Alias("--log-level", "log_level", str.lower),
    Alias("--model -m -hf --hf-repo", "model"),
    Alias("--quantization -q", "quantization", values.quantization, values.quantization_note),
    Alias("--tensor-parallel-size -tp", "tensor_parallel_size"),
    Alias("--pipeline-parallel-size -pp", "pipeline_parallel_size"),
    Alias("--threads -t", "threads", values.count),
]

VLLM: list[PeerFlag] = [
    Alias("--gpu-memory-utilization --device-memory-utilization", "memory_fraction"),
    Alias("--max-num-seqs", "max_sequences"),
    Alias("--max-num-batched-tokens", "step_tokens", values.count),
    Alias("--num-gpu-blocks-override", "kv_cache_tokens", values.blocks_as_tokens),
    Alias("--limit-mm-per-prompt", "max_images", values.image_limit, values.limits_note),
    Alias("--data-parallel-size -dp", "decoders"),
    Alias("--api-server-count -asc", "gateways"),
    Alias("--lora-modules", "lora", values.adapters, nargs="+"),
    Alias("--allowed-local-media-path", "allowed_media_path"),
    Alias("--speculative-config -sc", "speculate", values.draft_tokens, others=values.draft_head),
    Alias("--shutdown-timeout", "drain_seconds", lambda seconds: max(1, int(seconds))),
    Noted("--enable-prefix-caching", "prefixes are always cached"),
    Noted("--no-enable-prefix-caching", "caches stay on, and a request with a new cache_salt finds nothing"),
    Noted("--enable-chunked-prefill", "prompts are always computed in chunks of --step-tokens"),
    Noted("--async-scheduling --no-async-scheduling", "the engine has one scheduler"),
    Noted("--guided-decoding-backend", "llguidance always holds answers to their grammars", None),
    Noted("--max-logprobs", "a request may always ask for up to 20", None),
    Noted("--enable-auto-tool-choice", "tools are always on"),
    Noted("--tool-call-parser", FROM_TEMPLATE, None),
    Noted("--reasoning-parser", FROM_TEMPLATE, None),
    Noted("--chat-template-content-format", FROM_TEMPLATE, None),
    Noted("--trust-remote-code", "Chiasm has its own code for each family, and never runs a checkpoint's"),
    Noted("--tokenizer-mode", "the checkpoint's files decide this", None, ("auto", "hf", "slow", "mistral")),
    Noted("--config-format", "the checkpoint's files decide this", None),
    Alias("--task --convert", "runner", values.renaming(embed="pooling", embedding="pooling", score="auto")),
    Noted("--seed", "each request has its own seed", None),
    Noted("--enforce-eager", OWN_KERNELS),
    Noted("--compilation-config -cc", OWN_KERNELS, None),
    Noted("--optimization-level -O", OWN_KERNELS, None),
    Noted("--attention-backend --mm-encoder-attn-backend", OWN_KERNELS, None),
    Noted("--kv-cache-dtype", "the KV cache has the model's --dtype", None, ("auto",)),
    Noted("--block-size", "a block always has 16 tokens", None),
    Noted("--swap-space", "a preempted sequence is computed again", None),
    Noted("--distributed-executor-backend", "workers are always Ray's actors", None),
    Noted("--disable-custom-all-reduce", "workers always use torch's collectives"),
    Noted("--mm-encoder-tp-mode", "towers are never divided; add --encoders", None),
    Noted("--mm-processor-cache-gb", MEDIA_CACHE, None),
    Noted("--mm-processor-cache-type", MEDIA_CACHE, None),
    Noted("--disable-mm-preprocessor-cache", MEDIA_CACHE),
    Noted("--skip-mm-profiling", "encoders size their own batches"),
    Noted("--enable-lora", ADAPTERS),
    Noted("--enable-tower-connector-lora", ADAPTERS),
    Noted("--max-cpu-loras", ADAPTERS, None),
    Noted("--enable-prompt-tokens-details", "usage always has them"),
    Noted("--enable-request-id-headers", "every reply has x-request-id"),
    Noted("--disable-log-stats", LOGS),
    Noted("--disable-log-requests --enable-log-requests --no-enable-log-requests", LOGS),
    Noted("--disable-uvicorn-access-log", LOGS),
    Noted("--uvicorn-log-level", LOGS, None),
    Refused(
        "--allowed-media-domains",
        "Any public host may be fetched from, so restrict that in the network. "
        "--allowed-media-hosts adds private ones",
    ),
    Refused("--kv-cache-memory-bytes", "Give --kv-cache-tokens or --memory-fraction"),
    Refused("--cpu-offload-gb", "Use --quantization or --tensor-parallel-size to make the model fit"),
    Refused("--enable-expert-parallel -ep", "--tensor-parallel-size divides the experts too"),
    Refused("--tokenizer", "Put the tokenizer's files in the model's folder"),
    Refused("--hf-overrides", "Edit config.json in a copy of the model's folder"),
    Refused("--media-io-kwargs", "Send media_io_kwargs in requests"),
    Refused("--download-dir", "Set HF_HUB_CACHE"),
    Refused("--hf-token", "Set HF_TOKEN"),
    Refused("--otlp-traces-endpoint", "Set OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"),
    Refused("--ssl-keyfile --ssl-certfile --ssl-key-file --ssl-cert-file", TLS),
]

LLAMA_CPP: list[PeerFlag] = [
    Alias("--ctx-size -c", "max_model_len", values.count),
    Alias("--parallel -np", "max_sequences", values.count),
    Alias("--ubatch-size -ub", "step_tokens"),
    Alias("--alias -a", "served_model_name"),
    Alias("--chat-template-kwargs", "default_chat_template_kwargs"),
    Alias("--chat-template-file", "chat_template"),
    Alias("--media-path", "allowed_media_path"),
    Alias("--n-gpu-layers --gpu-layers -ngl", "device", values.device_for_layers, values.layers_note),
    Noted("--batch-size -b", "--step-tokens bounds a step", None),
    Noted("--jinja", "the checkpoint's chat template is always used"),
    Noted("--reasoning-format", "thoughts always go to reasoning_content", None, ("auto", "deepseek")),
    Noted("--flash-attn -fa", OWN_KERNELS, "?"),
    Noted("--cont-batching -cb", "batching is always continuous"),
    Noted("--threads-batch -tb", "--threads serves prompts too", None),
    Noted("--cache-reuse", "prefixes are always cached", None),
    Noted("--no-mmap --mlock", "weights are always copied into memory"),
    Noted("--metrics", "/metrics is always on"),
    Refused("--mmproj -mm", "Serve the model's safetensors release, which holds the tower too"),
    Refused("--cache-type-k -ctk --cache-type-v -ctv", "The KV cache has the model's --dtype"),
    Refused("--temp --temperature --top-k --top-p --min-p --repeat-penalty --n-predict -n", PER_REQUEST),
    Refused("--api-key-file", "Set CHIASM_API_KEY"),
]

PEER_FLAGS = [*SPELLINGS, *VLLM, *LLAMA_CPP]
