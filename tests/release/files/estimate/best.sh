#!/bin/bash
# A GPT of 6.7 billion parameters on mock data. Run it from a checkout of Megatron-LM.
set -euo pipefail
export CUDA_DEVICE_MAX_CONNECTIONS=1

GPUS_PER_NODE=8
NODES=${NODES:-1}

TP=2
PP=1
MICRO_BATCH=4
GLOBAL_BATCH=256

LAUNCHER=(
    --nproc_per_node "$GPUS_PER_NODE"
    --nnodes "$NODES"
    --node_rank "${NODE_RANK:-0}"
    --master_addr "${MASTER_ADDR:-localhost}"
    --master_port "${MASTER_PORT:-29500}"
)

SIZES=(
    --tensor-model-parallel-size "$TP"
    --pipeline-model-parallel-size "$PP"
    --micro-batch-size "$MICRO_BATCH"
    --global-batch-size "$GLOBAL_BATCH"
    --sequence-parallel
    --use-distributed-optimizer
    --overlap-grad-reduce
)

MODEL=(
    --num-layers 32
    --hidden-size 4096
    --num-attention-heads 32
    --seq-length 2048
    --max-position-embeddings 2048
    --tokenizer-type NullTokenizer
    --vocab-size 50257
    --bf16
)

torchrun "${LAUNCHER[@]}" pretrain_gpt.py "${SIZES[@]}" "${MODEL[@]}" \
    --mock-data --train-iters 200 --lr 1.2e-4 --log-interval 1 --eval-iters 0 --eval-interval 1000
