# Sets `variable` to the folder that holds `header`, looking first in `folder` of the Python package `module`.
# Setting the variable beforehand skips the search, and the need for Python.
function(latentia_find_headers variable header distribution module folder)
  if(EXISTS "${${variable}}/${header}")
    return()
  endif()
  unset(${variable} CACHE)  # pip builds in a temporary environment, so a remembered path may be gone
  find_package(Python QUIET COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "from importlib.util import find_spec; print(find_spec('${module}').submodule_search_locations[0])"
    OUTPUT_VARIABLE package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_path(${variable} ${header} HINTS "${package}/${folder}")
  if(NOT ${variable})
    message(FATAL_ERROR "${header} was not found. Run `pip install ${distribution}`, or set ${variable}.")
  endif()
endfunction()
