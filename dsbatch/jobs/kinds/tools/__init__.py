"""One module for each tool. The first tool that claims a file or a command gets it."""

from dsbatch.jobs.kinds.tools.axolotl import Axolotl
from dsbatch.jobs.kinds.tools.base import Tool
from dsbatch.jobs.kinds.tools.llamafactory import LlamaFactory
from dsbatch.jobs.kinds.tools.neox import NeoX
from dsbatch.jobs.kinds.tools.openrlhf import OpenRlhf
from dsbatch.jobs.kinds.tools.swift import Swift
from dsbatch.jobs.kinds.tools.trainer import Trainer

TOOLS: tuple[Tool, ...] = (NeoX(), Axolotl(), LlamaFactory(), Swift(), OpenRlhf(), Trainer())
