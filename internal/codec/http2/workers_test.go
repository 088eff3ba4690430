package http2

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/sendling/sendling/internal/message"
)

func TestServerReusesRequestsCleanly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		seen := make(map[*message.Request]bool)
		c := dial(t, func(req *message.Request) (*message.Response, error) {
			seen[req] = true
			if req.Header.Len() > 0 || req.Info.Details != "" || req.Err() != nil {
				t.Errorf("a request began with %v, %q, %v", req.Header.Fields(), req.Info.Details, req.Err())
			}
			req.Header.Add("left", "over")
			req.Info.Details = "left over"
			req.SetDeadline(message.RouteTimeout, time.Now().Add(time.Millisecond))
			return hello(req)
		})
		for id := uint32(1); id < 40; id += 2 {
			c.get(id)
			c.wantStatus(id, "200")
			c.outcome()
			pass(time.Second)
		}
		if len(seen) > 2 {
			t.Errorf("20 requests in turn took %d objects", len(seen))
		}
		pass(2 * workerPatience)
		s := c.server.(*server)
		s.mu.Lock()
		defer s.mu.Unlock()
		equal(t, "workers of an idle connection", len(s.workers.idle), 0)
	})
}

func TestServerReusesRequestOnlyOnceItsBodyIsClosed(t *testing.T) {
	for name, closes := range map[string]bool{"closed": true, "kept": false} {
		bubble(t, name, func(t *testing.T) {
			seen := make(map[*message.Request]bool)
			c := dial(t, func(req *message.Request) (*message.Response, error) {
				seen[req] = true
				body, err := readAll(req.Body)
				wantErr(t, err, nil)
				if closes {
					req.Body.Close()
				}
				return respond(200, text(body))
			})
			times(10, func(i uint32) {
				c.post(2*i + 1)
				c.data(2*i+1, true, "abc")
				equal(t, "outcome", c.outcome(), outcome{status: 200, received: 3, sent: 3, ended: true})
			})
			equal(t, "reused", len(seen) < 10, closes)
		})
	}
}
