/* Loads one JSON document a line as YAML, writes it out in block style, and loads that again. */

#include "driver.h"
#include "yaml.h"

static void load(yaml_document_t *document, const unsigned char *text, size_t size)
{
    yaml_parser_t parser;
    yaml_parser_initialize(&parser);
    yaml_parser_set_input_string(&parser, text, size);
    if (!yaml_parser_load(&parser, document))
        fail(parser.problem);
    yaml_parser_delete(&parser);
}

static void forget_styles(yaml_document_t *document)
{
    for (yaml_node_t *node = document->nodes.start; node < document->nodes.top; node++) {
        if (node->type == YAML_SCALAR_NODE)
            node->data.scalar.style = YAML_ANY_SCALAR_STYLE;
        else if (node->type == YAML_SEQUENCE_NODE)
            node->data.sequence.style = YAML_ANY_SEQUENCE_STYLE;
        else
            node->data.mapping.style = YAML_ANY_MAPPING_STYLE;
    }
}

/* Frees the document, and returns the size of its text. */
static size_t dump(yaml_document_t *document, unsigned char *output, size_t capacity)
{
    size_t size;
    yaml_emitter_t emitter;
    yaml_emitter_initialize(&emitter);
    yaml_emitter_set_unicode(&emitter, 1);
    yaml_emitter_set_output_string(&emitter, output, capacity, &size);
    if (!yaml_emitter_dump(&emitter, document) || !yaml_emitter_close(&emitter))
        fail(emitter.problem);
    yaml_emitter_delete(&emitter);
    return size;
}

static void work(const char *text, size_t size)
{
    static unsigned char output[1 << 16];
    for (const char *line = text, *end; line < text + size; line = end + 1) {
        end = strchr(line, '\n');
        yaml_document_t document;
        load(&document, (const unsigned char *)line, end - line);
        forget_styles(&document);
        size_t length = dump(&document, output, sizeof output);
        digest_bytes(output, length);
        load(&document, output, length);
        digest_number(document.nodes.top - document.nodes.start);
        yaml_document_delete(&document);
    }
}
