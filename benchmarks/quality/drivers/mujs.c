/* Runs a JavaScript program, which hands its results to emit(). */

#include "driver.h"
#include "mujs.h"

static void emit(js_State *state)
{
    const char *text = js_tostring(state, 1);
    digest_bytes(text, strlen(text));
    js_pushundefined(state);
}

static void work(const char *text, size_t size)
{
    (void)size;
    js_State *state = js_newstate(NULL, NULL, JS_STRICT);
    js_newcfunction(state, emit, "emit", 1);
    js_setglobal(state, "emit");
    if (js_dostring(state, text))
        fail("the script failed");
    js_freestate(state);
}
