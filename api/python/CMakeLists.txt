find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

# One module for every Python from 3.11 on, with the library inside it.
add_library(softdot_python MODULE
    native/arrays.c native/call.c native/contexts.c native/model_steps.c native/module.c native/request.c native/tensors.c)
set_target_properties(softdot_python PROPERTIES
    PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so LINKER_LANGUAGE C)
target_include_directories(softdot_python PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_definitions(softdot_python PRIVATE Py_LIMITED_API=0x030B0000)
target_link_libraries(softdot_python PRIVATE Python::Module softdot::softdot_static)
softdot_export_only(softdot_python PyInit__native)

# jaxlib is a build requirement for its headers alone. XLA refuses a handler built from headers
# newer than itself, which is why pyproject.toml pins the oldest version that the package supports.
execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
    OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(EXISTS "${jaxlib}/include/xla/ffi/api/c_api.h")
    target_sources(softdot_python PRIVATE native/xla.c)
    target_include_directories(softdot_python SYSTEM PRIVATE ${jaxlib}/include)
    target_compile_definitions(softdot_python PRIVATE SOFTDOT_HAVE_XLA)
else()
    message(STATUS "softdot: jaxlib: not found; the Python package will not take JAX arrays")
endif()

install(TARGETS softdot_python LIBRARY DESTINATION softdot COMPONENT python EXCLUDE_FROM_ALL)
