package xds_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/xds"
)

// clustersJSON is a response with clusters that are given as a name and its content in turn.
func clustersJSON(version string, pairs ...string) string {
	var list []string
	for i := 0; i < len(pairs); i += 2 {
		list = append(list, fmt.Sprintf(`{"@type": %q, "name": %q, "altStatName": %q}`, xds.ClusterType().URL(), pairs[i], pairs[i+1]))
	}
	return fmt.Sprintf(`{"version_info": %q, "resources": [%s]}`, version, strings.Join(list, ","))
}

func TestRESTPolling(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		calls, replies := make(chan *message.Request), make(chan *message.Response)
		r := newRig(t, message.HandlerFunc(func(req *message.Request) (*message.Response, error) {
			select {
			case calls <- req:
			case <-req.Context().Done():
			}
			select {
			case resp := <-replies:
				return resp, nil
			case <-req.Context().Done():
				return nil, req.Err()
			}
		}), "")
		c := r.watch(own(`api_type: REST cluster_names: "cp" refresh_delay {seconds: 5} request_timeout {seconds: 2}`), xds.ClusterType())
		// serve returns how long the request was in coming.
		serve := func(want string, status int, body string) time.Duration {
			t.Helper()
			start, call, req := time.Now(), <-calls, new(discoveryv3.DiscoveryRequest)
			data, err := message.ReadAll(call.Body, 1<<20)
			must(t, err)
			must(t, protojson.Unmarshal(data, req))
			if describe(req) != want || call.Method != "POST" || call.Path != "/v3/discovery:clusters" || req.GetNode().GetId() != "n" {
				t.Errorf("%s %s with %s, want %s", call.Method, call.Path, describe(req), want)
			}
			resp := message.NewResponse(status)
			resp.Body = message.BytesBody([]byte(body))
			replies <- resp
			return time.Since(start)
		}
		for range 20 {
			if wait := serve("Cluster", 500, ""); wait > 10*time.Second {
				t.Errorf("a failure put the next poll off for %v", wait)
			}
		}
		serve("Cluster", 200, strings.Replace(clustersJSON("1", "a", "1"), `"name"`, `"from_the_future": 1, "name"`, 1))
		if wait := serve("Cluster v1", 304, ""); wait < 5*time.Second || wait > 10*time.Second {
			t.Errorf("the poll came after %v, want one to two delays", wait)
		}
		serve("Cluster v1", 200, clustersJSON("2", "a", "bad"))
		serve(`Cluster v1 NACK cluster "a" will not do`, 200, clustersJSON("3", "b", "3"))
		<-calls
		time.Sleep(2 * time.Second)
		c.wantCounts(map[string]uint64{"update_success": 2, "update_rejected": 1, "update_failure": 21})
		if s := r.Status()[0]; c.state() != "b=3" || !strings.Contains(s.Obstacle, "within 2s") {
			t.Errorf("state = %q, status = %+v", c.state(), s)
		}
	})
}

func TestAStreamThatWaitsForAConnectionIsNotConnected(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, message.HandlerFunc(func(req *message.Request) (*message.Response, error) {
			time.Sleep(time.Minute)
			_, _ = req.Body.Next()
			<-req.Context().Done()
			return nil, req.Err()
		}), sotwAPI)
		r.watch(ads, xds.ClusterType())
		for want := range int64(2) {
			if time.Sleep(45 * time.Second); r.connectedState() != want {
				t.Errorf("connected_state = %d, want %d", r.connectedState(), want)
			}
		}
	})
}

func TestAFileIsAppliedAtOnceAndFollowedFromTheStart(t *testing.T) {
	path := filepath.Join(t.TempDir(), "cds.json")
	write := func(text string) {
		must(t, os.WriteFile(path+".new", []byte(text), 0o600))
		must(t, os.Rename(path+".new", path))
	}
	write(clustersJSON("1", "a", "1", "b", "1"))
	r := newRig(t, nil, "")
	c := r.prepare(fmt.Sprintf("path_config_source {path: %q}", path), xds.Watch{Type: xds.ClusterType()})
	version := c.stats.Root().Text("version_text")
	if c.state() != "a=1 b=1" || !c.Gate().IsOpen() || version.Used() {
		t.Errorf("before the start: state %q, gate %v, version_text %q", c.state(), c.Gate(), version.Value())
	}
	if r.Update(func() { r.start(c.resource) }); version.Value() != "1" {
		t.Errorf("version_text = %q", version.Value())
	}
	write(clustersJSON("2", "a", "bad", "c", "2"))
	c.await(t, "a=1 c=2")
	write(clustersJSON("3"))
	c.await(t, "")
}
