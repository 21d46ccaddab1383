"""Writes what FindPytorch.cmake needs to know, as a file of CMake."""

import sys
from pathlib import Path

import torch
from torch.utils import cpp_extension


def main(answers: str, wants_cuda: str = "") -> None:
    with_cuda = bool(wants_cuda and torch.version.cuda)
    make_extension = cpp_extension.CUDAExtension if with_cuda else cpp_extension.CppExtension
    extension = make_extension("horovod", [])
    has_new_abi = torch.compiled_with_cxx11_abi()
    facts = {
        "VERSION": torch.__version__,
        "CUDA": str(with_cuda).upper(),
        "ROCM": "FALSE",
        "CXX11": str(has_new_abi).upper(),
        "COMPILE_FLAGS": f"-D_GLIBCXX_USE_CXX11_ABI={int(has_new_abi)}",
        "INCLUDE_DIRS": ";".join(extension.include_dirs),
        "LIBRARY_DIRS": ";".join(extension.library_dirs),
        "LIBRARY_NAMES": ";".join(extension.libraries),
    }
    lines = [f"set(Pytorch_{name} [==[{value}]==])\n" for name, value in facts.items()]
    Path(answers).write_text("".join(lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
