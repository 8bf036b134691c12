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
    return ConfigError(text_at(error.text))
