# Finds PyTorch with one import of it, and sets the variables that horovod/torch/CMakeLists.txt reads.
#
# The build is for CUDA only if GPU operations were asked for. Else a CUDA wheel and any nvcc on the
# PATH would start one, which fails unless the two match. It is never for ROCm.

set(answers "${CMAKE_CURRENT_BINARY_DIR}/AboutPytorch.cmake")
execute_process(
    COMMAND ${PY_EXE} "${CMAKE_CURRENT_LIST_DIR}/about_pytorch.py" "${answers}" "${HAVE_CUDA}")
include("${answers}" OPTIONAL)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(Pytorch REQUIRED_VARS Pytorch_VERSION VERSION_VAR Pytorch_VERSION)

foreach(name IN LISTS Pytorch_LIBRARY_NAMES)
    find_library(Pytorch_${name}_LIBRARY ${name} HINTS ${Pytorch_LIBRARY_DIRS})
    list(APPEND Pytorch_LIBRARIES ${Pytorch_${name}_LIBRARY})
endforeach()
