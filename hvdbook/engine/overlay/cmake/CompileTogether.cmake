# Most of the build's time goes to reading the same headers for each source file. This joins the
# files into a few, by the headers that they share. It needs CMake 3.18, and an older one goes without.

# The first pattern that a file's path matches gives its group. The slowest comes first, so that
# it is started first.
set(COMPILE_GROUPS
    "framework=/horovod/(torch|mxnet|tensorflow)/"
    "tuning=/horovod/common/(optim/|parameter_manager)"
    "core=/horovod/common/"
    "transport=gloo/transport/"
    "allreduce=gloo/allreduce.cc"  # a name of its own would clash
    "gloo=gloo/")

function(compile_together target)
    if(NOT TARGET ${target} OR CMAKE_VERSION VERSION_LESS 3.18)
        return()
    endif()
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
    get_target_property(sources ${target} SOURCES)
    foreach(group IN LISTS COMPILE_GROUPS)
        string(REGEX MATCH "^([a-z]+)=(.*)" matched "${group}")
        set(name "${CMAKE_MATCH_1}")
        set(pattern "${CMAKE_MATCH_2}")
        set(members ${sources})
        list(FILTER members INCLUDE REGEX "${pattern}")
        list(FILTER sources EXCLUDE REGEX "${pattern}")
        if(members)
            set_source_files_properties(
                ${members} TARGET_DIRECTORY ${target} PROPERTIES UNITY_GROUP ${name})
        endif()
    endforeach()
endfunction()

foreach(target pytorch tensorflow mxnet gloo compatible_gloo compatible17_gloo)
    compile_together(${target})
endforeach()
