View = tuple[int, int, int, int, int, int]

BLOCK: int
DENSE_BEFORE: int
WIDTH_UNIT: int
MAX_WIDTH: int

class Index:
    def __init__(
        self,
        pages: int,
        codes: int,
        storage: int,
        batch: int,
        kv_heads: int,
        dim: int,
        width: int,
        /,
    ) -> None: ...

def record_bytes(width: int, /) -> int: ...
def available_kernels() -> list[str]: ...
def use_kernel(name: str, /) -> None: ...
def kernel() -> str: ...
def borrow_threads(parallel_for: int, get_num_threads: int, /) -> None: ...
def append(index: Index, length: int, keys: View, values: View, /) -> bool: ...
def attention(
    index: Index,
    length: int,
    mask: int,
    query: View,
    scale: float,
    threshold: float,
    out: View,
    exact: int,
    /,
) -> tuple[int, int]: ...
def search(
    index: Index, length: int, mask: int, query: View, min_score: float, hits: int, /
) -> None: ...
