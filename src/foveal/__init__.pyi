from . import convert as convert
from . import decode as decode
from . import memory as memory
from . import nn as nn
from . import probe as probe
from . import vision as vision
from .documents.document import Document
from .hf.caching.cache import Cache
from .hf.enable import disable, enable, status
from .loading.checkpoint import load, load_tokenizer
from .ops.attend import attention
from .ops.index import KVIndex
from .session.model import SharedModel
from .session.session import Session

__all__ = [
    "Cache",
    "Document",
    "KVIndex",
    "Session",
    "SharedModel",
    "attention",
    "disable",
    "enable",
    "load",
    "load_tokenizer",
    "status",
]

__version__: str
