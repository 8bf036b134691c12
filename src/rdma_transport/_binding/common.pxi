# Text and errors, both ways across the boundary.

PROTOCOL_VERSION = RT_PROTOCOL_VERSION


cdef str text_of(rt_bytes text):
    return PyUnicode_DecodeUTF8(text.data, text.length, "replace") if text.length else ""


cdef str text_at(const char *text):
    return (<bytes>text).decode("utf-8", "replace") if text else ""


cdef rt_bytes utf8_of(object text, str role) except *:
    """Borrows the encoding that `text` caches."""
    cdef Py_ssize_t length = 0
    cdef const char *data
    try:
        data = PyUnicode_AsUTF8AndSize(text, &length)
    except UnicodeEncodeError:
        raise ConfigError(f"{role} must be valid Unicode, and {text!r:.80} is not") from None
    return rt_bytes(data, length)


cdef object refusal(rt_status status, rt_error *error):
    if status == RT_NO_MEMORY:
        return OutOfMemoryError(text_at(error.text))
    if status == RT_CLOSED:
        return TransferCancelledError(text_at(error.text))
    if status == RT_GPU_FAILED:
        return TransportError(f"CUDA failed: {text_at(error.text)}")
    return ConfigError(text_at(error.text))


# Between `keep_gil` and `retake_gil` there may be calls to the core and nothing else. The core
# lets go of the GIL only if it is delayed: once given away, it can take milliseconds to get back.

cdef extern from "Python.h" nogil:
    void *PyEval_SaveThread()
    void PyEval_RestoreThread(void *)


cdef void let_go_of_gil(void *saved) noexcept nogil:
    (<void **>saved)[0] = PyEval_SaveThread()


cdef inline void keep_gil(void **saved) noexcept:
    saved[0] = NULL
    rt_before_delay(let_go_of_gil, saved)


cdef inline void retake_gil(void **saved) noexcept nogil:
    if saved[0]:
        PyEval_RestoreThread(saved[0])
    else:
        rt_before_delay(NULL, NULL)
