# softdot-bench runs each operation from flags, writes valid JSON, and refuses bad flags by name.

foreach(problem "--shape;40x300;--axis;0;--log" "--op;backward;--dtype;bf16;--shape;3x5x70"
                "--op;dot;--b-dtype;e2m1;--b-transposed;--fast;--shape;70x40x96"
                "--op;dot;--dtype;f16;--b-dtype;e3m2;--shape;2x4000x4000"
                "--op;quantize;--out-dtype;e2m3;--shape;9x70" "--op;dequantize;--shape;9x70"
                "--op;loss;--dtype;bf16;--shape;9x700")
    execute_process(COMMAND ${BENCH} --json --repeats 1 ${problem}
                    OUTPUT_VARIABLE json COMMAND_ERROR_IS_FATAL ANY)
    string(JSON format GET "${json}" format)
    string(JSON seconds GET "${json}" results 0 seconds)
    string(JSON ceiling GET "${json}" results 0 ceiling_seconds)
    # Readers of format 1 rely on these keys, and GET fails on one that is missing.
    set(keys suite op shape dtype out_dtype bytes flops kernel workspace_bytes ceiling)
    if(problem MATCHES "--op;dot")
        list(APPEND keys batch b_dtype b_transposed fast)
    elseif(NOT problem MATCHES "quantize|loss")
        list(APPEND keys axis log shift)
    endif()
    foreach(key ${keys})
        string(JSON value GET "${json}" results 0 ${key})
    endforeach()
    foreach(key version backend level device)
        string(JSON value GET "${json}" ${key})
    endforeach()
    if(NOT format EQUAL 1 OR NOT seconds GREATER 0 OR NOT ceiling GREATER 0)
        message(FATAL_ERROR "${problem} gave ${json}")
    endif()
endforeach()

foreach(case "no suite;nonsense" "--shape is;--shape;4x0" "--axis is 2;--shape;4x4;--axis;2"
             "needs --shape;--log" "MxNxK;--op;dot;--shape;4x4" "--dtype is;--dtype;f8"
             "x.dtype is e4m3;--shape;4;--dtype;e4m3" "backend is;--backend;gpu"
             "larger than;--shape;99999999999x99999999999")
    list(POP_FRONT case words)
    execute_process(COMMAND ${BENCH} ${case} RESULT_VARIABLE status OUTPUT_QUIET ERROR_VARIABLE error)
    if(NOT status EQUAL 1 OR NOT error MATCHES "${words}")
        message(FATAL_ERROR "${case} ended with ${status} and said: ${error}")
    endif()
endforeach()

execute_process(COMMAND ${BENCH} --help OUTPUT_VARIABLE help COMMAND_ERROR_IS_FATAL ANY)
if(NOT help MATCHES "Suites:.*rows")
    message(FATAL_ERROR "--help lists no suites")
endif()
