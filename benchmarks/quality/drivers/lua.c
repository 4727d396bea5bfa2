/* Runs a Lua program, whose calls of emit(string) make the digest. */

#include "driver.h"
#include "lauxlib.h"
#include "lualib.h"

static int emit(lua_State *state)
{
    size_t length;
    const char *text = luaL_checklstring(state, 1, &length);
    digest_bytes(text, length);
    return 0;
}

static void work(const char *text, size_t size)
{
    lua_State *state = luaL_newstate();
    luaL_requiref(state, LUA_GNAME, luaopen_base, 1);
    luaL_requiref(state, LUA_STRLIBNAME, luaopen_string, 1);
    luaL_requiref(state, LUA_TABLIBNAME, luaopen_table, 1);
    luaL_requiref(state, LUA_MATHLIBNAME, luaopen_math, 1);
    lua_register(state, "emit", emit);
    if (luaL_loadbuffer(state, text, size, "input") || lua_pcall(state, 0, 0, 0))
        fail(lua_tostring(state, -1));
    lua_close(state);
}
