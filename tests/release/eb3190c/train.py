"""The main job: deepspeed --num_gpus 2 launchers/train.py --config job.json"""

from dsbatch.runtime.entry import main

if __name__ == "__main__":
    main()
