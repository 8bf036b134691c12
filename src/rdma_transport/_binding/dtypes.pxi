# NumPy's dtypes and the codes that travel for them.


cdef dict long_doubles = {63: ("float80", "complex160"), 112: ("float128", "complex256")}


cdef bint is_long_double(str name) except -1:
    return any(name in names for names in long_doubles.values())


cdef object numpy_dtype(str name):
    """None for a type that NumPy lacks on this platform."""
    if is_long_double(name):
        names = long_doubles.get(np.finfo(np.longdouble).nmant, ())
        return dict(zip(names, (np.dtype(np.longdouble), np.dtype(np.clongdouble)))).get(name)
    return np.dtype(getattr(np, name)) if hasattr(np, name) else None


cdef bint is_in_ml_dtypes(str name) except -1:
    """Without importing it, which takes several times as long as importing NumPy."""
    if name == "complex32":
        return not importlib.metadata.version("ml_dtypes").startswith("0.5.")
    return not is_long_double(name) and not hasattr(np, name)


cdef list dtype_names = [text_at(rt_dtype_name(code)) for code in range(RT_DTYPE_COUNT)]
cdef list dtypes = [numpy_dtype(name) for name in dtype_names]
cdef dict codes = {dtype: code for code, dtype in enumerate(dtypes) if dtype is not None}
cdef list ml_codes = [code for code, name in enumerate(dtype_names) if is_in_ml_dtypes(name)]
cdef bint has_ml_dtypes = False


cdef int load_ml_dtypes() except -1:
    global has_ml_dtypes
    if has_ml_dtypes:
        return 0
    import ml_dtypes
    for code in ml_codes:
        dtypes[code] = np.dtype(getattr(ml_dtypes, dtype_names[code]))
        codes[dtypes[code]] = code
    has_ml_dtypes = True
    return 0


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
        load_ml_dtypes()
        code = codes.get(np.dtype(array.dtype.type), -1)
    if code < 0:
        raise TypeError(_tensors.explain_dtype(array.dtype))
    return code | RT_BIG_ENDIAN if swapped else code


cdef object dtype_of(unsigned code):
    if dtypes[code & ~RT_BIG_ENDIAN] is None:
        load_ml_dtypes()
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
        for code in (*codes.values(), *ml_codes):
            if names is None or dtype_names[code] in names:
                mask |= 1 << code
        masks[names] = mask
    return mask


cdef uint64_t numpy_mask = mask_of(None)
