/* Streams XML through callbacks. The input is pugixml's: lines that are skipped, an empty line, and
   documents separated by form feeds. */

#include "driver.h"
#include "expat.h"

enum { CHUNK = 4096 };

static void on_start(void *data, const char *name, const char **attributes)
{
    digest_bytes(name, strlen(name));
    for (; *attributes; attributes += 2)
        digest_bytes(attributes[1], strlen(attributes[1]));
}

static void on_end(void *data, const char *name)
{
    digest_number(name[0]);
}

static void on_text(void *data, const char *text, int length)
{
    digest_bytes(text, length);
}

static void parse(const char *document, size_t length)
{
    XML_Parser parser = XML_ParserCreateNS(NULL, ' ');
    /* The default salt is random, and no two runs would execute the same. */
    XML_SetHashSalt(parser, 1);
    XML_SetElementHandler(parser, on_start, on_end);
    XML_SetCharacterDataHandler(parser, on_text);
    for (size_t done = 0, part; done < length; done += part) {
        part = length - done < CHUNK ? length - done : CHUNK;
        if (!XML_Parse(parser, document + done, part, done + part == length))
            fail(XML_ErrorString(XML_GetErrorCode(parser)));
    }
    XML_ParserFree(parser);
}

static void work(const char *text, size_t size)
{
    for (const char *at = strstr(text, "\n\n") + 2; at < text + size;) {
        size_t length = strcspn(at, "\f");
        parse(at, length);
        at += length + 1;
    }
}
