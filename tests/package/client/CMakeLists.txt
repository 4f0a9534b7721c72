# A project that knows only C, and takes softdot from a git URL or from an installation.
cmake_minimum_required(VERSION 3.25)
project(client C)

if(URL)
    include(FetchContent)
    FetchContent_Declare(softdot GIT_REPOSITORY ${URL} GIT_TAG main)
    FetchContent_MakeAvailable(softdot)
else()
    find_package(softdot 0.1 REQUIRED)
endif()

add_executable(shared client.c)
target_link_libraries(shared PRIVATE softdot::softdot)
add_executable(static client.c)
target_link_libraries(static PRIVATE softdot::softdot_static)
