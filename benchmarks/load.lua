-- For wrk, with one connection to a thread so that each answer can be checked against its own request.
-- Arguments: the content type, then pairs of a body's file and its right class.

local threads = {}

function setup(thread)
  thread:set("turn", #threads)
  table.insert(threads, thread)
end

function init(args)
  cases, right, wrong = {}, 0, 0
  for i = 2, #args, 2 do
    local body = io.open(args[i], "rb"):read("*a")
    table.insert(cases, { wrk.format("POST", nil, { ["Content-Type"] = args[1] }, body), args[i + 1] })
  end
end

function request()
  turn = turn + 1
  return cases[turn % #cases + 1][1]
end

function response(status, _, body)
  if status == 200 and body:match('"index": ?(%d+)') == cases[turn % #cases + 1][2] then
    right = right + 1
  else
    wrong = wrong + 1
  end
end

function done(summary, latency)
  local right, wrong = 0, 0
  for _, thread in ipairs(threads) do
    right, wrong = right + thread:get("right"), wrong + thread:get("wrong")
  end
  print(string.format('{"right": %d, "wrong": %d, "seconds": %f, "p50": %f, "p99": %f}',
    right, wrong, summary.duration / 1e6, latency:percentile(50) / 1e3, latency:percentile(99) / 1e3))
end
