#!/bin/sh
# Repeats the H100 runs behind docs/performance.md, in about two minutes. Build with all four sink modes first.
set -eu
cd "$(dirname "$0")"
bench() { latentia bench --json "$@"; }

bench --no-peers --foreign-kernel --host-time --group dense_small sparse_few_heads gqa_decode > results/h100.jsonl
bench --no-peers --foreign-kernel --group dense_large dense_fp8 sparse_many_heads >> results/h100.jsonl
bench --no-peers --foreign-kernel --group prefill_full prefill_window shared_prefix dual_path >> results/h100.jsonl
bench --foreign-kernel --host-time --group q8_decode >> results/h100.jsonl
bench --foreign-kernel --group q8_prefill q8_more >> results/h100.jsonl
bench --no-peers --no-variants --group dense_formats q8_experts >> results/h100.jsonl
bench --no-peers --cases cases.jsonl --group dense_more sparse_more attention_more sinks >> results/h100.jsonl
bench --no-peers --cases cases.jsonl --group mma_sync --kernel sm80_rows16 >> results/h100.jsonl
bench --no-peers --cases cases.jsonl --group mma_sync --kernel sm80_rows32 >> results/h100.jsonl
bench --no-peers --cases cases.jsonl --group mma_sync --kernel sm86_rows16 >> results/h100.jsonl
bench --no-peers --cases cases.jsonl --group mma_sync --kernel sm75_rows16 >> results/h100.jsonl
bench --no-peers --batch-invariant --group dense_small dense_large gqa_decode > results/h100_batch_invariant.jsonl
bench --no-peers --batch-invariant --group sparse_few_heads sparse_many_heads >> results/h100_batch_invariant.jsonl
