#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

rt_status rt_fail(rt_error *error, rt_status status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->text, sizeof error->text, format, arguments);
    va_end(arguments);
    return status;
}

rt_status rt_fail_errno(rt_error *error, rt_status status, int code, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->text, sizeof error->text, format, arguments);
    va_end(arguments);
    size_t used = strlen(error->text);
    snprintf(error->text + used, sizeof error->text - used, ": %s", strerror(code));
    return status;
}
