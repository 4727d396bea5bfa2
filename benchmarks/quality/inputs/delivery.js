// Routes the parcels in `rows` over a grid of streets, loads vans, and prints their manifests.

var SIDE = 20;

function Heap() { this.items = []; }

Heap.prototype.push = function (item) {
  var items = this.items, at = items.length;
  for (; at > 0 && items[(at - 1) >> 1].cost > item.cost; at = (at - 1) >> 1)
    items[at] = items[(at - 1) >> 1];
  items[at] = item;
};

Heap.prototype.pop = function () {
  var items = this.items, top = items[0], last = items.pop(), at = 0, child;
  while ((child = 2 * at + 1) < items.length) {
    if (child + 1 < items.length && items[child + 1].cost < items[child].cost) child++;
    if (last.cost <= items[child].cost) break;
    items[at] = items[child];
    at = child;
  }
  if (items.length) items[at] = last;
  return top;
};

function streetsFrom(corner) {
  return [corner - SIDE, corner - 1, corner + 1, corner + SIDE]
    .filter(function (to) { return to >= 0 && to < SIDE * SIDE; })
    .map(function (to) { return {to: to, minutes: 1 + (corner * 31 + to * 17) % 23 / 4}; });
}

var streets = [];
while (streets.length < SIDE * SIDE) streets.push(streetsFrom(streets.length));

function minutesFrom(depot) {
  var best = streets.map(function () { return Infinity; }), queue = new Heap();
  queue.push({corner: depot, cost: best[depot] = 0});
  while (queue.items.length) {
    var here = queue.pop(), exits = streets[here.corner];
    if (here.cost > best[here.corner]) continue;
    for (var n = 0; n < exits.length; n++) {
      var cost = here.cost + exits[n].minutes, to = exits[n].to;
      if (cost < best[to]) queue.push({corner: to, cost: best[to] = cost});
    }
  }
  return best;
}

function printManifest(van, minutes) {
  van.sort(function (a, b) { return a.name < b.name ? -1 : a.name > b.name ? 1 : a.id - b.id; });
  var text = "";
  for (var n = 0; n < van.length; n++)
    text += [van[n].name, van[n].code, Math.floor(minutes[van[n].to])].join("\t") + "\n";
  emit(text);
}

var depots = {};
rows.forEach(function (parcel, id) {
  var fields = /^([^;]+); ([^;]+); \d+-(\d+)/.exec(parcel.label);
  var initials = fields[2].split(" ").map(function (word) { return word.charAt(0); });
  parcel.id = id;
  parcel.name = fields[1];
  parcel.month = parseInt(fields[3], 10);
  parcel.code = initials.join("").toUpperCase() + "-" + id;
  (depots[parcel.from] = depots[parcel.from] || []).push(parcel);
});

Object.keys(depots).forEach(function (depot) {
  var minutes = minutesFrom(depot * 13), van = [], weight = 0;
  depots[depot].sort(function (a, b) { return a.month - b.month || a.id - b.id; });
  depots[depot].forEach(function (parcel) {
    if (weight + parcel.weight > 120) {
      printManifest(van, minutes);
      van = [];
      weight = 0;
    }
    van.push(parcel);
    weight += parcel.weight;
  });
  printManifest(van, minutes);
});
