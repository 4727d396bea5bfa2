-- Learns the words of `text`, and suggests common ones in place of the rarest.

local Node = {}
Node.__index = Node

function Node.new()
  return setmetatable({ children = {}, count = 0 }, Node)
end

function Node:find(word)
  for i = 1, #word do
    local letter = word:byte(i)
    local child = self.children[letter]
    if not child then
      child = Node.new()
      self.children[letter] = child
    end
    self = child
  end
  return self
end

local function distance(a, b)
  local above = {}
  for j = 0, #b do
    above[j] = j
  end
  for i = 1, #a do
    local row, letter = { [0] = i }, a:sub(i, i)
    for j = 1, #b do
      local cost = letter == b:sub(j, j) and 0 or 1
      row[j] = math.min(above[j] + 1, row[j - 1] + 1, above[j - 1] + cost)
    end
    above = row
  end
  return above[#b]
end

local trie, words = Node.new(), {}
for word in text:gsub("<.->", " "):lower():gmatch("%a+") do
  local node = trie:find(word)
  if node.count == 0 then
    node.word = word
    table.insert(words, node)
  end
  node.count = node.count + 1
end
table.sort(words, function(a, b)
  return a.count > b.count or a.count == b.count and a.word < b.word
end)

for rare = #words - 39, #words do
  local word, best, least = words[rare].word, nil, math.huge
  for common = 1, 100 do
    local score = distance(word, words[common].word) + 1 / words[common].count
    if score < least then
      best, least = words[common], score
    end
  end
  emit(("%s: %s (%d)"):format(word, best.word, best.count))
end
