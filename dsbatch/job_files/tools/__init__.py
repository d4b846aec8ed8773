"""The jobs of training tools, such as the Trainer, LLaMA-Factory, axolotl and ms-swift."""
