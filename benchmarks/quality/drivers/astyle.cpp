// Reformats C. The input is units separated by form feeds, which get one of two styles in turn.

#include <sstream>

#include "astyle.h"
#include "driver.h"

class Lines : public astyle::ASSourceIterator {
    std::vector<std::string> lines;
    size_t next = 0, peeked = 0;

  public:
    explicit Lines(const std::string &unit)
    {
        std::istringstream stream(unit);
        for (std::string line; std::getline(stream, line);)
            lines.push_back(line);
    }
    std::streamoff getPeekStart() const override { return peeked ? next : 0; }
    int getStreamLength() const override { return lines.size(); }
    bool hasMoreLines() const override { return next + peeked < lines.size(); }
    std::string nextLine(bool) override { return lines.at(next++); }
    std::string peekNextLine() override { return lines.at(next + peeked++); }
    void peekReset() override { peeked = 0; }
    std::streamoff tellg() override { return next + peeked; }
};

static void work(const char *text, size_t size)
{
    bool attached = false;
    for (size_t at = 0, length; at < size; at += length + 1) {
        length = strcspn(text + at, "\f");
        Lines lines(std::string(text + at, length));
        astyle::ASFormatter formatter;
        formatter.setCStyle();
        formatter.setFormattingStyle((attached ^= true) ? astyle::STYLE_KR : astyle::STYLE_ALLMAN);
        formatter.setOperatorPaddingMode(true);
        formatter.setMaxCodeLength(80);
        formatter.init(&lines);
        while (formatter.hasMoreLines()) {
            std::string line = formatter.nextLine();
            digest_bytes(line.data(), line.size());
        }
    }
}
