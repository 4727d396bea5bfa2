"""Scripts for the SQLite driver: two applications with different schemas and statements."""

from collections.abc import Callable

from .prose import Prose

Row = Callable[[], tuple[object, ...]]


def _repeat(statement: str, count: int, row: Row) -> list[str]:
    """A prepared statement, and the values for running it `count` times."""
    return [statement, *("".join(f"\t{value}" for value in row()) for _ in range(count))]


def shop() -> str:
    """Orders and stock: mostly numbers, point queries and sums."""
    r = Prose("shop")
    customers, products, orders = 1500, 800, 4000
    lines = [
        "CREATE TABLE customer(id INTEGER PRIMARY KEY, name TEXT, email TEXT, region INT)",
        "CREATE TABLE product(id INTEGER PRIMARY KEY, title TEXT, price REAL, stock INT)",
        "CREATE TABLE sale(id INTEGER PRIMARY KEY, customer INT, day TEXT, state TEXT)",
        "CREATE TABLE item(sale INT, product INT, quantity INT CHECK (quantity > 0))",
        "CREATE INDEX sale_customer ON sale(customer, day)",
        "CREATE INDEX item_sale ON item(sale)",
        "BEGIN",
        *_repeat(
            "INSERT INTO customer VALUES (NULL, ?, ?, ?)",
            customers,
            lambda: (r.name(), r.email(), r.popular(20)),
        ),
        *_repeat(
            "INSERT INTO product VALUES (NULL, ?, ? / 100.0, 500)",
            products,
            lambda: (r.words(2, 8), r.popular(20000)),
        ),
        *_repeat(
            "INSERT INTO sale VALUES (NULL, ?, ?, 'open')",
            orders,
            lambda: (r.popular(customers), r.date()),
        ),
        *_repeat(
            "INSERT INTO item VALUES (?, ?, ?)",
            3 * orders,
            lambda: (r.randint(1, orders), r.popular(products), r.popular(6)),
        ),
        "COMMIT",
        "CREATE INDEX item_product ON item(product)",
        "CREATE INDEX customer_name ON customer(name)",
    ]
    for _ in range(6):
        lines += _repeat(
            "SELECT s.day, p.title, i.quantity * p.price FROM sale s JOIN item i ON i.sale = s.id"
            " JOIN product p ON p.id = i.product WHERE s.customer = ? ORDER BY s.day DESC LIMIT 10",
            200,
            lambda: (r.popular(customers),),
        )
        lines += _repeat(
            "UPDATE product SET stock = stock - ? WHERE id = ?",
            300,
            lambda: (r.popular(5), r.popular(products)),
        )
        lines += _repeat("DELETE FROM item WHERE sale = ?", 60, lambda: (r.popular(orders),))
        for _ in range(120):
            lines += [
                f"SELECT id, email FROM customer WHERE name >= '{r.name()}' ORDER BY name LIMIT 5",
                f"UPDATE sale SET state = '{r.word()}' WHERE customer = {r.popular(customers)}",
            ]
        lines += [
            "SELECT c.region, count(*), sum(i.quantity) FROM item i JOIN sale s ON s.id = i.sale"
            f" JOIN customer c ON c.id = s.customer WHERE s.day > '{r.date()}' GROUP BY 1",
            "SELECT substr(day, 1, 7), count(DISTINCT customer) FROM sale GROUP BY 1 ORDER BY 2, 1",
            f"SELECT upper(title), price FROM product WHERE title LIKE '%{r.word()}%' ORDER BY 2",
            "SELECT title FROM product WHERE id NOT IN"
            " (SELECT product FROM item WHERE quantity > 3)",
        ]
    return "\n".join(lines) + "\n"


def forum() -> str:
    """Threads, posts and votes: longer text, more searching, and composite keys."""
    r = Prose("forum")
    members, threads, posts = 2500, 1200, 9000
    lines = [
        "CREATE TABLE member(id INTEGER PRIMARY KEY, nick TEXT, joined TEXT, karma INT DEFAULT 0)",
        "CREATE TABLE thread(id INTEGER PRIMARY KEY, board TEXT, subject TEXT NOT NULL, views INT)",
        "CREATE TABLE post(id INTEGER PRIMARY KEY, thread INT, author INT, day TEXT, body TEXT)",
        "CREATE TABLE vote(post INT, member INT, weight INT, PRIMARY KEY (post, member))",
        "CREATE INDEX post_thread ON post(thread)",
        "CREATE INDEX thread_board ON thread(board, views)",
        "BEGIN",
        *_repeat(
            "INSERT INTO member(nick, joined) VALUES (?, ?)",
            members,
            lambda: (r.words(1, 2, "_"), r.date()),
        ),
        *_repeat(
            "INSERT INTO thread VALUES (NULL, ?, ?, 0)",
            threads,
            lambda: (f"board-{r.popular(30)}", r.sentence()),
        ),
        *_repeat(
            "INSERT INTO post VALUES (NULL, ?, ?, ?, ?)",
            posts,
            lambda: (r.popular(threads), r.popular(members), r.date(), r.words(4, 40)),
        ),
        "COMMIT",
        "CREATE INDEX post_author ON post(author, day)",
    ]
    for _ in range(10):
        lines += _repeat(
            "INSERT OR REPLACE INTO vote VALUES (?, ?, ?)",
            700,
            lambda: (r.popular(posts), r.popular(members), r.popular(3)),
        )
        lines += _repeat(
            "SELECT m.nick, p.body, (SELECT sum(weight) FROM vote WHERE post = p.id) FROM post p"
            " LEFT JOIN member m ON m.id = p.author WHERE p.thread = ? ORDER BY p.day, p.id",
            150,
            lambda: (r.popular(threads),),
        )
        lines += _repeat(
            "UPDATE thread SET views = views + 1 WHERE id = ?", 300, lambda: (r.popular(threads),)
        )
        for _ in range(50):
            lines += [
                f"SELECT subject FROM thread WHERE board = 'board-{r.popular(30)}'"
                " ORDER BY views DESC LIMIT 15",
                f"SELECT count(*), max(day) FROM post WHERE author IN ({r.popular(members)}, 7)",
                f"DELETE FROM post WHERE id = {r.randint(1, posts)} AND length(body) < 100",
            ]
        lines += [
            f"SELECT id FROM post WHERE day > '{r.date()}' AND body LIKE '%{r.words(2, 2)}%'",
            "SELECT t.board, avg(length(p.body)) FROM thread t JOIN post p ON p.thread = t.id"
            " WHERE t.views > 1 GROUP BY t.board HAVING count(*) > 5 ORDER BY 2 DESC",
            "UPDATE member SET karma = (SELECT count(*) FROM post WHERE author = member.id)"
            f" WHERE joined BETWEEN '{r.date()}' AND '2025'",
        ]
    return "\n".join(lines) + "\n"
