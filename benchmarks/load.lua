-- For wrk, with one connection to a thread so that each answer can be checked against its own request.
-- Arguments: the content type, then pairs of a body's file and its right class.
-- Prints a line for each thread, with "sent,answered,right" for each request: wrk's own percentiles include invented samples.

local ffi = require("ffi")
ffi.cdef("typedef struct { long s, ns; } moment; int clock_gettime(int, moment *);")
local moment = ffi.new("moment")
local threads = {}

local function now()
  ffi.C.clock_gettime(1, moment)
  return tonumber(moment.s) + tonumber(moment.ns) / 1e9
end

function setup(thread)
  thread:set("turn", 7 * #threads)
  table.insert(threads, thread)
end

function init(args)
  cases, records = {}, {}
  for i = 2, #args, 2 do
    local file = io.open(args[i], "rb")
    local body = file:read("*a")
    file:close() -- wrk cannot watch a socket whose descriptor is high.
    table.insert(cases, { wrk.format("POST", nil, { ["Content-Type"] = args[1] }, body), args[i + 1] })
  end
end

function request()
  turn, sent = turn + 1, now()
  return cases[turn % #cases + 1][1]
end

function response(status, _, body)
  local right = status == 200 and body:match('"index": ?(%d+)') == cases[turn % #cases + 1][2]
  table.insert(records, string.format("%.6f,%.6f,%d", sent, now(), right and 1 or 0))
end

function done()
  for _, thread in ipairs(threads) do
    print("client " .. table.concat(thread:get("records"), " "))
  end
end
