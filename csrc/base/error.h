#ifndef RT_BASE_ERROR_H
#define RT_BASE_ERROR_H

#include "rdma_transport.h"

/* Both describe the failure in `error` and return `status`. The second appends errno's text. */
rt_status rt_fail(rt_error *error, rt_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
rt_status rt_fail_errno(rt_error *error, rt_status status, int code, const char *format, ...)
    __attribute__((format(printf, 4, 5)));

#endif
