# Sets LATENTIA_WITH_CUDA from the option LATENTIA_CUDA and the nvcc that this machine has.
set(LATENTIA_OLDEST_NVCC 12.8)
set(LATENTIA_WITH_CUDA OFF)
if(NOT LATENTIA_CUDA)
  return()
endif()

find_program(CMAKE_CUDA_COMPILER NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(CMAKE_CUDA_COMPILER)
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE nvcc_banner)
  string(REGEX MATCH "release ([0-9]+\\.[0-9]+)" nvcc_release "${nvcc_banner}")
  if(CMAKE_MATCH_1 VERSION_LESS LATENTIA_OLDEST_NVCC)
    # Whoever has nvcc expects GPU kernels, and pip hides warnings, so this is an error even under AUTO.
    set(too_old "${CMAKE_CUDA_COMPILER}")
    unset(CMAKE_CUDA_COMPILER CACHE)
    message(FATAL_ERROR
      "Latentia's GPU kernels need CUDA ${LATENTIA_OLDEST_NVCC} or later, and ${too_old} is ${nvcc_release}. "
      "Point CUDACXX at a newer nvcc, or build for the CPU alone with LATENTIA_CUDA=OFF.")
  endif()
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
  set(LATENTIA_WITH_CUDA ON)
elseif(LATENTIA_CUDA STREQUAL "AUTO")
  message(STATUS "nvcc was not found, so Latentia is built for the CPU alone")
else()
  message(FATAL_ERROR "LATENTIA_CUDA is ${LATENTIA_CUDA}, but nvcc was not found. Put it on PATH, or set CUDACXX.")
endif()
