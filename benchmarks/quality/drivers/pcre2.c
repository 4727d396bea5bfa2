/* Searches a log. The input is one pattern a line, an empty line, and the log. */

#define PCRE2_CODE_UNIT_WIDTH 8
#include "driver.h"
#include "pcre2.h"

static void search(const pcre2_code *pattern, const char *log)
{
    pcre2_match_data *match = pcre2_match_data_create_from_pattern(pattern, NULL);
    const PCRE2_SIZE *bounds = pcre2_get_ovector_pointer(match);
    for (const char *line = log, *end; (end = strchr(line, '\n')); line = end + 1) {
        int groups;
        PCRE2_SPTR subject = (PCRE2_SPTR)line;
        PCRE2_SIZE from = 0;
        while ((groups = pcre2_match(pattern, subject, end - line, from, 0, match, NULL)) > 0) {
            digest_bytes(bounds, 2 * groups * sizeof *bounds);
            from = bounds[1];
        }
        if (groups != PCRE2_ERROR_NOMATCH)
            fail("a search failed");
    }
    pcre2_match_data_free(match);
}

static void work(const char *text, size_t size)
{
    const char *log = (const char *)memmem(text, size, "\n\n", 2) + 2;
    for (const char *line = text, *end; *line != '\n'; line = end + 1) {
        int error;
        PCRE2_SIZE offset;
        end = strchr(line, '\n');
        pcre2_code *pattern = pcre2_compile((PCRE2_SPTR)line, end - line, 0, &error, &offset, NULL);
        if (!pattern)
            fail("a pattern does not compile");
        search(pattern, log);
        pcre2_code_free(pattern);
    }
}
