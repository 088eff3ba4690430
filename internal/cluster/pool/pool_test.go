package pool

import (
	"errors"
	"io"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sendling/sendling/internal/message"
)

var (
	plain       = Key{Protocol: HTTP1}
	multiplexed = Key{Protocol: HTTP2}
)

func (r *rig) wantReason(c *call, want message.ResetReason) {
	r.t.Helper()
	if failure, ok := errors.AsType[*message.UpstreamError](c.err); !c.done || !ok || failure.Reason != want {
		r.t.Errorf("done = %v with %v, want %v", c.done, c.err, want)
	}
}

func TestIdleConnectionsAreReusedLastInFirstOut(t *testing.T) {
	run(t, "", func(r *rig) {
		calls := r.sendMany(3, plain)
		r.settle()
		for _, i := range []int{2, 0, 1} {
			calls[i].finish(nil)
		}
		for _, i := range []int{1, 0, 2} {
			r.want("connection", r.send(plain).conn(), calls[i].conn())
		}
		r.wantCount("upstream_cx_http1_total", 3)
		r.wantCount("upstream_rq_total", 6)
		r.wantCount("upstream_rq_pending_total", 3)
	})
}

func TestKeysShareNoConnection(t *testing.T) {
	run(t, "", func(r *rig) {
		keys := []Key{plain, multiplexed, {HighPriority: true}, {ServerName: "a"}, {VerifyName: "a"}}
		for range 2 {
			for i, key := range keys {
				c := r.send(key)
				r.settle()
				r.want("connection", c.conn(), i)
				c.finish(nil)
			}
		}
	})
}

func TestBurstOnAColdPool(t *testing.T) {
	tests := []struct {
		name                             string
		protocol                         Protocol
		http2                            bool
		capacity, firstDials, finalDials int
	}{
		{"HTTP/1", HTTP1, false, 1, 50, 50},
		{"HTTP/2", HTTP2, true, 100, 1, 1},
		{"HTTP/2 with a low limit", HTTP2, true, 10, 1, 5},
		{"ALPN gives HTTP/2", Negotiated, true, 100, 1, 1},
		{"ALPN gives HTTP/1", Negotiated, false, 1, 1, 50},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			run(t, "", func(r *rig) {
				r.http2, r.capacity = tt.http2, tt.capacity
				r.sendMany(50, Key{Protocol: tt.protocol})
				r.wantOpen(tt.firstDials)
				r.settle()
				r.settle()
				r.wantOpen(tt.finalDials)
				r.wantCount("upstream_rq_total", 50)
			})
		})
	}
}

func TestWaiterTakesWhicheverIsReadyFirst(t *testing.T) {
	run(t, "", func(r *rig) {
		first := r.send(plain)
		r.settle()
		second := r.send(plain)
		first.finish(nil)
		r.want("connection before the dial ends", second.conn(), 0)
		r.settle()
		r.want("connection that was left over", r.send(plain).conn(), 1)
	})
}

func TestRaisedLimitServesTheQueue(t *testing.T) {
	run(t, "thresholds { max_connections { value: 1 } }", func(r *rig) {
		r.http2 = true
		calls := r.sendMany(2, multiplexed)
		r.settle()
		r.want("connection while full", calls[1].conn(), -1)
		r.conns[0].capacity = 2
		r.conns[0].owner.CapacityChanged()
		synctest.Wait()
		r.want("connection", calls[1].conn(), 0)
	})
}

func TestCancelledWaiterLeavesItsDialToOthers(t *testing.T) {
	run(t, "", func(r *rig) {
		first := r.send(plain)
		first.req.Cancel(message.ErrClientReset)
		synctest.Wait()
		if !errors.Is(first.err, message.ErrClientReset) {
			t.Errorf("err = %v, want the cause", first.err)
		}
		second := r.send(plain)
		r.settle()
		r.want("connection", second.conn(), 0)
		r.wantCount("upstream_cx_total", 1)
		r.wantCount("upstream_rq_cancelled", 1)
	})
}

func TestFailedDial(t *testing.T) {
	failFirst := func(nth int) error {
		if nth == 1 {
			return &message.UpstreamError{Reason: message.ConnectTimeout}
		}
		return nil
	}
	t.Run("spares requests that have another dial", func(t *testing.T) {
		run(t, "", func(r *rig) {
			r.dialError = failFirst
			first := r.send(plain)
			time.Sleep(dialTime / 2)
			second := r.send(plain)
			r.settle()
			r.wantReason(first, message.ConnectTimeout)
			r.want("connection", second.conn(), 0)
			r.wantCount("upstream_cx_connect_fail", 1)
			r.wantCount("upstream_cx_connect_timeout", 1)
		})
	})
	t.Run("fails all that queued behind it", func(t *testing.T) {
		run(t, "thresholds { max_connections { value: 1 } }", func(r *rig) {
			r.dialError = failFirst
			calls := r.sendMany(5, plain)
			r.settle()
			for _, c := range calls {
				r.wantReason(c, message.ConnectTimeout)
			}
			r.wantCount("upstream_cx_total", 1)
		})
	})
}

func TestConnectionThatClosesAtOnceIsNotRedialledForEver(t *testing.T) {
	run(t, "", func(r *rig) {
		r.onOpen = (*fakeConn).Drain
		c := r.send(plain)
		r.settle()
		r.wantReason(c, message.ConnectionTerminated)
		r.wantCount("upstream_cx_total", 1)
	})
}

func TestRefusalIsAskedOnlyBeforeTheFirstAnswer(t *testing.T) {
	run(t, "", func(r *rig) {
		alert, reports := &message.UpstreamError{Reason: message.ConnectionTerminated, Replayable: true}, 0
		r.cfg.Refusal = func(err error, _ string) *message.UpstreamError {
			if errors.Is(err, io.EOF) {
				return nil
			}
			reports++
			return &message.UpstreamError{Reason: message.ConnectFailure}
		}
		r.http2, r.capacity = true, 10
		calls := r.sendMany(2, multiplexed)
		r.settle()
		for _, c := range calls {
			c.finish(alert)
			r.wantReason(c, message.ConnectFailure)
		}
		r.want("reports", reports, 1)

		calls = r.sendMany(2, Key{Protocol: HTTP2, ServerName: "proven"})
		r.settle()
		calls[0].finish(nil)
		calls[1].finish(&message.UpstreamError{Reason: message.RemoteReset})
		r.wantReason(calls[1], message.RemoteReset)
	})
}

func TestReplay(t *testing.T) {
	stale := &message.UpstreamError{Reason: message.ConnectionTerminated, Replayable: true}
	for name, last := range map[string]error{"succeeds": nil, "gives up": stale} {
		t.Run(name, func(t *testing.T) {
			run(t, "", func(r *rig) {
				const pooled = 10
				calls := r.sendMany(pooled, plain)
				r.settle()
				for _, c := range calls {
					c.finish(nil)
				}
				c, used := r.send(plain), map[int]bool{}
				for range maxReplays {
					used[c.conn()] = true
					c.finish(stale)
				}
				r.want("different connections", len(used), maxReplays)
				r.settle()
				r.want("last connection", c.conn(), pooled)
				if c.finish(last); !c.done || !errors.Is(c.err, last) {
					t.Errorf("done = %v with %v, want %v", c.done, c.err, last)
				}
				r.wantOpen(pooled - maxReplays)
			})
		})
	}
}

func TestRenewFailsNoRequest(t *testing.T) {
	run(t, "", func(r *rig) {
		r.http2, r.capacity = true, 2
		busy := r.sendMany(2, multiplexed)
		idle := r.send(plain)
		r.settle()
		idle.finish(nil)
		waiting := r.send(multiplexed)

		r.Renew()
		busy[0].finish(nil)
		r.want("connection, though an old one has room", waiting.conn(), -1)
		r.wantOpen(2)
		r.settle()
		r.want("connection", waiting.conn(), 2)
		busy[1].finish(nil)
		r.wantOpen(1)
		r.wantCount("upstream_cx_connect_fail", 0)
		if err := errors.Join(busy[0].err, busy[1].err, waiting.err); err != nil {
			t.Error(err)
		}
	})
}

func TestDrainServesStragglers(t *testing.T) {
	run(t, "", func(r *rig) {
		calls := r.sendMany(2, plain)
		r.settle()
		calls[0].finish(nil)
		r.Drain()
		synctest.Wait()
		r.wantOpen(1)
		late := r.send(plain)
		r.settle()
		calls[1].finish(nil)
		late.finish(nil)
		r.wantOpen(0)
		if err := errors.Join(calls[1].err, late.err); err != nil {
			t.Error(err)
		}
	})
}

func TestKeysAreBounded(t *testing.T) {
	run(t, "", func(r *rig) {
		busy := r.send(plain)
		for i := range 2 * maxLanes {
			c := r.send(Key{ServerName: strconv.Itoa(i)})
			r.settle()
			c.finish(nil)
		}
		r.wantOpen(maxLanes)
		r.want("lanes", len(r.lanes), maxLanes)
		r.want("connection of a recent key", r.send(Key{ServerName: strconv.Itoa(2*maxLanes - 2)}).conn(), 2*maxLanes-1)
		busy.finish(nil)
		r.want("connection of the busy key", r.send(plain).conn(), busy.conn())
	})
}

func TestBreakers(t *testing.T) {
	for _, limit := range []string{"thresholds", "per_host_thresholds"} {
		t.Run("connections in "+limit, func(t *testing.T) {
			run(t, limit+" { max_connections { value: 1 } }", func(r *rig) {
				calls := r.sendMany(2, plain)
				r.settle()
				r.wantOpen(1)
				r.wantCount("upstream_cx_overflow", 1)
				calls[0].finish(nil)
				r.want("connection", calls[1].conn(), 0)

				other := r.send(Key{ServerName: "other"})
				r.settle()
				r.want("another key's one connection", other.conn(), 1)
				if _, err := r.Open(r.t.Context(), Key{Protocol: Opaque}); err == nil {
					t.Error("an opaque connection passed the limit")
				}
			})
		})
	}
	t.Run("pending", func(t *testing.T) {
		run(t, "thresholds { max_pending_requests { value: 1 } }", func(r *rig) {
			r.wantReason(r.sendMany(2, plain)[1], message.Overflow)
			r.wantCount("upstream_rq_pending_overflow", 1)
			if high := r.send(Key{HighPriority: true}); high.done {
				t.Errorf("the other priority failed: %v", high.err)
			}
		})
	})
	t.Run("requests", func(t *testing.T) {
		run(t, "thresholds { max_requests { value: 1 } }", func(r *rig) {
			r.http2, r.capacity = true, 10
			calls := r.sendMany(2, multiplexed)
			r.settle()
			r.wantReason(calls[1], message.Overflow)
			r.wantReason(r.send(multiplexed), message.Overflow)
			calls[0].finish(nil)
			r.want("connection", r.send(multiplexed).conn(), 0)
		})
	})
}

func TestCloseEndsEverything(t *testing.T) {
	run(t, "", func(r *rig) {
		busy := r.send(plain)
		opaque, err := r.Open(r.t.Context(), Key{Protocol: Opaque})
		if err != nil {
			t.Fatal(err)
		}
		synctest.Wait()
		waiting := r.send(plain)
		r.want("load", int(r.Load()), 3)

		r.cfg.Group.Close()
		r.wantOpen(0)
		synctest.Wait()
		r.wantReason(busy, message.ConnectionTerminated)
		r.wantReason(waiting, message.LocalConnectFailure)
		r.wantReason(r.send(plain), message.LocalConnectFailure)
		if _, err := opaque.Read(make([]byte, 1)); err == nil {
			t.Error("the opaque connection is still open")
		}
		opaque.Close()
	})
}
