-- Summarises the access log in `text` by status, page and agent.

local Group = {}
Group.__index = Group

function Group.new(key)
  return setmetatable({ key = key, sizes = {}, bytes = 0 }, Group)
end

function Group:add(request)
  self.sizes[#self.sizes + 1] = request.size
  self.bytes = self.bytes + request.size
end

function Group:summary()
  local sizes, squares = self.sizes, 0
  local mean = self.bytes / #sizes
  table.sort(sizes)
  for i = 1, #sizes do
    squares = squares + (sizes[i] - mean) * (sizes[i] - mean)
  end
  local deviation = math.floor(math.sqrt(squares / #sizes))
  return string.format("%s %d %d %d", self.key, #sizes, sizes[#sizes // 2 + 1], deviation)
end

local function checksum(word)
  local sum = 0
  for i = 1, #word do
    sum = (sum * 31 + word:byte(i)) % 65521
  end
  return sum
end

local requests = {}
for line in text:gmatch("[^\n]+") do
  local client, path, status, size, agent = line:match('^(%S+) .-"%u+ (%S+) .-" (%d+) (%d+) .- "(.*)"')
  local request = { client = client, status = status, size = tonumber(size), agent = agent }
  request.folders = {}
  for folder in path:gmatch("/(%a+)") do
    table.insert(request.folders, folder)
  end
  requests[#requests + 1] = request
end

local function report(key_of)
  local by_key, groups = {}, {}
  for _, request in ipairs(requests) do
    local key = key_of(request)
    if not by_key[key] then
      by_key[key] = Group.new(key)
      groups[#groups + 1] = by_key[key]
    end
    by_key[key]:add(request)
  end
  table.sort(groups, function(a, b)
    if a.bytes ~= b.bytes then return a.bytes > b.bytes end
    return a.key < b.key
  end)
  local lines = {}
  for i, group in ipairs(groups) do
    lines[i] = group:summary()
  end
  emit(table.concat(lines, "\n"))
end

report(function(request) return request.status end)
report(function(request) return request.folders[1] or "" end)
report(function(request) return request.agent:match("%a+"):lower() end)
report(function(request) return #request.folders .. " deep, " .. request.status end)
report(function(request) return "shard " .. checksum(request.client .. request.agent) % 64 end)
