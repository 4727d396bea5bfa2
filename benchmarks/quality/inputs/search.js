// Indexes the articles in `rows`, ranks them by their links, and answers queries.

function stem(word) {
  return word.length > 5 && word.slice(-3) === "ing" ? word.slice(0, -3) : word.replace(/e[rs]$/, "");
}

function Index() {
  this.postings = Object.create(null);
  this.lengths = [];
}

Index.prototype.add = function (id, text) {
  var counts = Object.create(null), words = text.toLowerCase().match(/[a-z]+/g);
  words.map(stem).forEach(function (term) { counts[term] = (counts[term] || 0) + 1; });
  for (var term in counts) {
    if (!(term in this.postings)) this.postings[term] = [];
    this.postings[term].push({id: id, count: counts[term]});
  }
  this.lengths[id] = words.length;
};

Index.prototype.search = function (query, rank) {
  var byId = {}, hits = [], words = query.split(" ");
  for (var w = 0; w < words.length; w++) {
    var list = this.postings[stem(words[w])] || [];
    var rarity = this.lengths.length / (list.length + 1);
    for (var p = 0; p < list.length; p++) {
      var id = list[p].id;
      if (!byId[id]) hits.push(byId[id] = {id: id, score: rank[id]});
      byId[id].score += rarity * list[p].count / this.lengths[id];
    }
  }
  return hits.sort(function (a, b) { return b.score - a.score || a.id - b.id; });
};

function rankByLinks() {
  var rank = rows.map(function () { return 1 / rows.length; });
  for (var step = 0; step < 15; step++) {
    var updated = rows.map(function () { return 0.15 / rows.length; });
    for (var id = 0; id < rows.length; id++) {
      var links = rows[id].links;
      for (var n = 0; n < links.length; n++) updated[links[n]] += 0.85 * rank[id] / links.length;
    }
    rank = updated;
  }
  return rank;
}

function editDistance(a, b) {
  var above = [], i, j;
  for (j = 0; j <= b.length; j++) above[j] = j;
  for (i = 1; i <= a.length; i++) {
    var row = [i];
    for (j = 1; j <= b.length; j++) {
      var cost = a.charCodeAt(i - 1) === b.charCodeAt(j - 1) ? 0 : 1;
      row[j] = Math.min(above[j] + 1, row[j - 1] + 1, above[j - 1] + cost);
    }
    above = row;
  }
  return above[b.length];
}

var index = new Index(), rank = rankByLinks();
rows.forEach(function (row, id) { index.add(id, row.title + " " + row.body); });
var terms = Object.keys(index.postings).sort();

rows.slice(0, 20).forEach(function (row, id) {
  emit(index.search(row.title, rank).slice(0, 20).map(function (hit, place) {
    return place + ". " + rows[hit.id].title.toUpperCase() + " (" + hit.score.toFixed(3) + ")";
  }).join("\n"));
  for (var n = id; n < terms.length; n += 40)
    if (editDistance(terms[n], row.title.split(" ")[0]) <= 2) emit(JSON.stringify({or: terms[n]}));
});
