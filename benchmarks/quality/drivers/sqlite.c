/* Runs a script on an in-memory database. Each line is a statement, or a tab followed by
   tab-separated values to bind to the last statement and run it with. */

#include "driver.h"
#include "sqlite3.h"

static void execute(sqlite3_stmt *statement)
{
    while (sqlite3_step(statement) == SQLITE_ROW)
        for (int column = 0; column < sqlite3_column_count(statement); column++) {
            const unsigned char *value = sqlite3_column_text(statement, column);
            digest_bytes(value, sqlite3_column_bytes(statement, column));
        }
    if (sqlite3_reset(statement) != SQLITE_OK)
        fail(sqlite3_errmsg(sqlite3_db_handle(statement)));
}

static void bind_values(sqlite3_stmt *statement, const char *at)
{
    for (int index = 1; *at++ == '\t'; index++) {
        size_t length = strcspn(at, "\t\n");
        if (strspn(at, "0123456789") == length)
            sqlite3_bind_int64(statement, index, atoll(at));
        else
            sqlite3_bind_text(statement, index, at, length, SQLITE_STATIC);
        at += length;
    }
}

static void work(const char *text, size_t size)
{
    sqlite3 *database;
    sqlite3_stmt *statement = NULL;
    if (sqlite3_open(":memory:", &database) != SQLITE_OK)
        fail("cannot open a database");
    for (const char *line = text, *end; line < text + size; line = end + 1) {
        end = strchr(line, '\n');
        if (*line == '\t') {
            bind_values(statement, line);
        } else {
            sqlite3_finalize(statement);
            if (sqlite3_prepare_v2(database, line, end - line, &statement, NULL) != SQLITE_OK)
                fail(sqlite3_errmsg(database));
            if (sqlite3_bind_parameter_count(statement))
                continue;
        }
        execute(statement);
    }
    sqlite3_finalize(statement);
    sqlite3_close(database);
}
