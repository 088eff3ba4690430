package report

import (
	"fmt"
	"slices"
)

// row is a line of the published table.
type row struct {
	id, work, unit string
	kind           kind
	// limit is the most that meets the target, or zero if there is none.
	limit float64
}

type kind uint8

const (
	absolute kind = iota
	// toPeer is a ratio to the cheaper of HAProxy and nginx. Those are charted.
	toPeer
	// toBaseline is a ratio to Sendling with less to do.
	toBaseline
)

func rows() []row {
	return []row{
		{"h1", "HTTP/1.1, CPU a request", "µs", toPeer, 1},
		{"h2", "HTTP/2 with TLS, CPU a request", "µs", toPeer, 1},
		{"h1-p99", "HTTP/1.1, p99 at a fixed rate", "µs", toPeer, 1.2},
		{"h2-p99", "HTTP/2 with TLS, p99 at a fixed rate", "µs", toPeer, 1.2},
		{"jwt", "The same JWT, CPU a request", "µs", toPeer, 0.5},
		{"jwt-new", "A new JWT each time, CPU a request", "µs", toPeer, 0},
		{"grpc", "gRPC, CPU a call", "µs", toPeer, 1},
		{"tunnel", "HBONE, CPU an exchange", "µs", toPeer, 1},
		{"bulk", "HBONE, CPU a MiB", "µs", toPeer, 1},
		{"tcp", "Plain TCP, CPU a MiB", "µs", toPeer, 0},
		{"egress", "Scrubbed egress, CPU a request", "µs", toBaseline, 1.25},
		{"egress-bulk", "Scrubbed egress, CPU a MiB", "µs", toBaseline, 1.25},
		{"memory-short", "Idle memory, short file", "MiB", absolute, 40},
		{"memory-bootstrap", "Idle memory, bootstrap", "MiB", absolute, 40},
		{"start-short", "Start to ready, short file", "ms", absolute, 50},
		{"start-bootstrap", "Start to ready, bootstrap", "ms", absolute, 50},
		{"proxytest", "`proxytest.Start` to ready", "ms", absolute, 5},
		{"idle-h1", "An idle HTTP/1.1 connection", "KiB", absolute, 16},
		{"idle-tcp", "An idle plain TCP tunnel", "KiB", absolute, 16},
		{"idle-tls", "An idle HTTP/1.1 connection with TLS", "KiB", absolute, 48},
		{"idle-h2", "An idle HTTP/2 connection with TLS", "KiB", absolute, 48},
		{"idle-hbone", "An idle HBONE tunnel, both ends", "KiB", absolute, 48},
		{"apply", "Applying 10,000 clusters and routes", "s", absolute, 2},
		{"routes", "With those, CPU a request", "µs", toBaseline, 1.1},
		{"endpoint", "With those, CPU an endpoint update over delta", "ms", absolute, 1},
		{"endpoint-sotw", "The same over state-of-the-world", "ms", absolute, 1},
		{"tenfold-time", "Applying 100,000 clusters and routes", "s", toBaseline, 12},
		{"tenfold-memory", "Memory with those", "MiB", toBaseline, 12},
	}
}

func findRow(id string) row {
	all := rows()
	if i := slices.IndexFunc(all, func(r row) bool { return r.id == id }); i >= 0 {
		return all[i]
	}
	return row{id: id}
}

func (r row) targetText() string {
	if r.limit == 0 {
		return "none"
	}
	return fmt.Sprintf("%g%s", r.limit, r.suffix())
}

func (r row) suffix() string {
	if r.kind == absolute {
		return " " + r.unit
	}
	return "×"
}
