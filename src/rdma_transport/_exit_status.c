/* Records the SystemExit that ends the program, which Python does not show to atexit handlers.
 *
 * The interpreter gets the status by reading the exception's `code` when no Python frame is left,
 * so that attribute is given a getter which notices. A trace function could see the exception too,
 * but would slow every line of the program, and displace debuggers. */
#include <Python.h>

static PyObject *member; /* the original descriptor of SystemExit.code */
static PyObject *final_code;

static PyObject *get_code(PyObject *error, void *unused)
{
    PyObject *code = Py_TYPE(member)->tp_descr_get(member, error, NULL);
    if (code && !PyEval_GetFrame())
        Py_XSETREF(final_code, Py_NewRef(code));
    return code;
}

static int set_code(PyObject *error, PyObject *code, void *unused)
{
    return Py_TYPE(member)->tp_descr_set(member, error, code);
}

#if PY_VERSION_HEX < 0x030C0000
#define PyType_GetDict(type) Py_NewRef((type)->tp_dict)

static _PyCFunctionFast original_exit;

static PyObject *exit_with_instance(PyObject *sys, PyObject *const *arguments, Py_ssize_t count)
{
    PyObject *type, *value, *traceback;
    original_exit(sys, arguments, count);
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    PyErr_Restore(type, value, traceback);
    return NULL;
}

/* In Python 3.11, sys.exit raises a bare value with no `code` to read. The function is changed in
 * place, because `sys.exit(main())` has fetched it before main runs. */
static void make_exit_raise_instances(void)
{
    PyMethodDef *method = PyModule_GetDef(PyImport_AddModule("sys"))->m_methods;
    for (; method->ml_name; method++) {
        if (strcmp(method->ml_name, "exit") == 0 && method->ml_flags == METH_FASTCALL) {
            original_exit = (_PyCFunctionFast)(void (*)(void))method->ml_meth;
            method->ml_meth = _PyCFunction_CAST(exit_with_instance);
        }
    }
}
#endif

static PyObject *watch(PyObject *module, PyObject *unused)
{
    static PyGetSetDef code = {"code", get_code, set_code, "exception code", NULL};
    PyTypeObject *type = (PyTypeObject *)PyExc_SystemExit;
    if (member)
        Py_RETURN_NONE;
    if (!(member = PyObject_GetAttrString(PyExc_SystemExit, "code")))
        return NULL;

    PyObject *attributes = PyType_GetDict(type);
    PyObject *descriptor = PyDescr_NewGetSet(type, &code);
    int failed = !descriptor || PyDict_SetItemString(attributes, "code", descriptor);
    Py_XDECREF(descriptor);
    Py_DECREF(attributes);
    if (failed)
        return NULL;
    PyType_Modified(type);
#if PY_VERSION_HEX < 0x030C0000
    make_exit_raise_instances();
#endif
    Py_RETURN_NONE;
}

static PyObject *final_exit(PyObject *module, PyObject *unused)
{
    return final_code ? PyObject_CallOneArg(PyExc_SystemExit, final_code) : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"watch", watch, METH_NOARGS, "Starts to watch. It may be called again."},
    {"final_exit", final_exit, METH_NOARGS, "The SystemExit that is ending the program, or None."},
    {NULL},
};

PyMODINIT_FUNC PyInit__exit_status(void)
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_exit_status", NULL, -1, methods};
    return PyModule_Create(&definition);
}
