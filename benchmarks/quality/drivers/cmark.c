/* Renders Markdown pages, separated by form feeds, as HTML and as rewrapped Markdown. */

#include "cmark.h"
#include "driver.h"

static void consume(char *output)
{
    digest_bytes(output, strlen(output));
    free(output);
}

static void work(const char *text, size_t size)
{
    for (const char *page = text; page < text + size;) {
        size_t length = strcspn(page, "\f");
        int options = CMARK_OPT_SMART | CMARK_OPT_VALIDATE_UTF8;
        cmark_node *tree = cmark_parse_document(page, length, options);
        consume(cmark_render_html(tree, CMARK_OPT_DEFAULT));
        consume(cmark_render_commonmark(tree, CMARK_OPT_DEFAULT, 80));
        cmark_node_free(tree);
        page += length + 1;
    }
}
