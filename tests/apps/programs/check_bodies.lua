-- A wrk script that compares each body with the file named by its argument.
local threads = {}

function setup(thread)
  table.insert(threads, thread)
end

function init(arguments)
  expected = assert(io.open(arguments[1], "rb")):read("*a")
  wrong = 0
end

function response(status, _, body)
  if status ~= 200 or body ~= expected then
    wrong = wrong + 1
  end
end

function done(summary)
  local total = 0
  for _, thread in ipairs(threads) do
    total = total + thread:get("wrong")
  end
  local errors = summary.errors
  print(string.format("bytes=%d wrong=%d refused=%d broken=%d", summary.bytes, total,
                      errors.connect, errors.read + errors.write))
end
