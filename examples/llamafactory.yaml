# A LLaMA-Factory job for 8 GPUs, with a global batch of 192.
model_name_or_path: Qwen/Qwen2.5-7B
stage: sft
do_train: true
finetuning_type: full
dataset: alpaca_en_demo
template: qwen
cutoff_len: 2048
deepspeed: examples/trainer_config.json
output_dir: runs/sft
per_device_train_batch_size: 4
gradient_accumulation_steps: 6
bf16: true
