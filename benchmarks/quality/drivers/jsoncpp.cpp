// Parses one JSON document a line, visits every value, and writes the document out indented.

#include <memory>

#include "driver.h"
#include "json/json.h"

static void visit(const Json::Value &value)
{
    digest_number(value.type());
    if (value.isIntegral())
        digest_number(value.asLargestInt());
    for (const Json::Value &child : value)
        visit(child);
}

static void work(const char *text, size_t size)
{
    std::unique_ptr<Json::CharReader> reader(Json::CharReaderBuilder().newCharReader());
    for (const char *line = text, *end; line < text + size; line = end + 1) {
        end = strchr(line, '\n');
        Json::Value document;
        std::string error;
        if (!reader->parse(line, end, &document, &error))
            fail(error.c_str());
        visit(document);
        std::string output = Json::StyledWriter().write(document);
        digest_bytes(output.data(), output.size());
    }
}
