/* Runs a Python program, which leaves a string in the variable `result`. */

#include "Python.h"
#include "driver.h"

static void check(PyStatus status)
{
    if (PyStatus_Exception(status))
        Py_ExitStatusException(status);
}

/* Nothing is installed. The standard library is read from the source tree, which this file is at
   the top of, and compiled in every run, so that no run depends on what an earlier one cached. */
static void start(void)
{
    char library[sizeof __FILE__] = __FILE__;
    strcpy(strrchr(library, '/'), "/Lib");
    PyConfig config;
    PyConfig_InitIsolatedConfig(&config);
    config.use_hash_seed = config.module_search_paths_set = 1;
    config.site_import = config.write_bytecode = 0;
    check(PyConfig_SetBytesString(&config, &config.pycache_prefix, "/dev/null"));
    check(PyConfig_SetBytesString(&config, &config.home, library));
    check(PyWideStringList_Append(&config.module_search_paths, config.home));
    check(Py_InitializeFromConfig(&config));
    PyConfig_Clear(&config);
}

static void work(const char *text, size_t size)
{
    if (!Py_IsInitialized())
        start();
    if (PyRun_SimpleString(text))
        fail("the program failed");
    PyObject *result = PyObject_GetAttrString(PyImport_AddModule("__main__"), "result");
    Py_ssize_t length;
    const char *bytes = result ? PyUnicode_AsUTF8AndSize(result, &length) : NULL;
    if (!bytes)
        fail("the program left no result");
    digest_bytes(bytes, length);
    Py_DECREF(result);
}
