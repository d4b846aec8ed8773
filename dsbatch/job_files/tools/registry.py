"""One module for each tool. The first tool that claims a file or a command gets it."""

from dsbatch.job_files.tools.axolotl import Axolotl
from dsbatch.job_files.tools.base import Tool
from dsbatch.job_files.tools.llamafactory import LlamaFactory
from dsbatch.job_files.tools.neox import NeoX
from dsbatch.job_files.tools.openrlhf import OpenRlhf
from dsbatch.job_files.tools.swift import Swift
from dsbatch.job_files.tools.trainer import Trainer

TOOLS: tuple[Tool, ...] = (NeoX(), Axolotl(), LlamaFactory(), Swift(), OpenRlhf(), Trainer())
