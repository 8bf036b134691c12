# NumPy's dtypes and the codes that travel for them.


cdef object local_dtype(str name):
    """None for a type that this platform or this ml_dtypes lacks."""
    extended = {63: ("float80", "complex160"), 112: ("float128", "complex256")}
    if any(name in names for names in extended.values()):
        names = extended.get(np.finfo(np.longdouble).nmant, ())
        return dict(zip(names, (np.dtype(np.longdouble), np.dtype(np.clongdouble)))).get(name)
    kind = getattr(ml_dtypes, name, None) or getattr(np, name, None)
    return np.dtype(kind) if kind else None


cdef list dtype_names = [text_at(rt_dtype_name(code)) for code in range(RT_DTYPE_COUNT)]
cdef list dtypes = [local_dtype(name) for name in dtype_names]
cdef dict codes = {dtype: code for code, dtype in enumerate(dtypes) if dtype is not None}
# By type number, which spares the common types a dictionary look-up.
cdef int builtin_codes[24]


cdef int fill_builtin_codes() except -1:
    for number in range(24):
        builtin_codes[number] = codes.get(cnp.PyArray_DescrFromType(number), -1)
    return 0


fill_builtin_codes()


cdef int code_of(cnp.ndarray array) except -1:
    cdef int number = cnp.PyArray_TYPE(array)
    cdef bint swapped = cnp.PyArray_ISBYTESWAPPED(array) and cnp.PyArray_ITEMSIZE(array) > 1
    cdef int code = builtin_codes[number] if 0 <= number < 24 else -1
    if code < 0:
        code = codes.get(np.dtype(array.dtype.type), -1)
    if code < 0:
        raise TypeError(_tensors.explain_dtype(array.dtype))
    return code | RT_BIG_ENDIAN if swapped else code


cdef object dtype_of(unsigned code):
    dtype = dtypes[code & ~RT_BIG_ENDIAN]
    return dtype.newbyteorder(">") if code & RT_BIG_ENDIAN else dtype


cdef str name_of_dtype(unsigned code):
    name = dtype_names[code & ~RT_BIG_ENDIAN]
    return f"big-endian {name}" if code & RT_BIG_ENDIAN else name


cdef dict masks = {}


cdef uint64_t mask_of(object names) except? 0:
    """A bit for each of these dtypes (all, for None) that can be held here."""
    mask = masks.get(names)
    if mask is None:
        mask = 0
        for code in codes.values():
            if names is None or dtype_names[code] in names:
                mask |= 1 << code
        masks[names] = mask
    return mask


cdef uint64_t numpy_mask = mask_of(None)
