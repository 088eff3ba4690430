package proxytest_test

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"pgregory.net/rapid"

	"github.com/sendling/sendling/proxy/proxytest"
)

// meshSnapshots draws whole snapshots from few names, so that one often changes, drops or brings back what another had.
func meshSnapshots(ports []int) *rapid.Generator[[]string] {
	return rapid.Custom(func(t *rapid.T) (resources []string) {
		const typed = `{"@type": %s, %s}`
		var routes []string
		// Every assignment and table is always there, or what is warming could wait for one for good.
		for _, service := range []string{"a", "b", "c", "d", "shared"} {
			endpoints := strings.TrimPrefix(assignment(service, rapid.SampledFrom(ports).Draw(t, "port")), "load_assignment: {")
			resources = append(resources, fmt.Sprintf(typed, resource.EndpointType, strings.TrimSuffix(endpoints, "}")))
		}
		for _, name := range []string{"a", "b", "c", "d"} {
			port := rapid.SampledFrom(ports).Draw(t, "port")
			fields := fmt.Sprintf("name: %s, connect_timeout: %ds, ", name, rapid.IntRange(30, 31).Draw(t, "timeout"))
			switch kind := rapid.SampledFrom([]string{"own", "shared", "static", "absent"}).Draw(t, "kind"); kind {
			case "absent":
				fields = ""
			case "static":
				fields += assignment(name, port)
			default:
				service := map[string]string{"own": name, "shared": "shared"}[kind]
				fields += "type: EDS, eds_cluster_config: {service_name: " + service + ", eds_config: {ads: {}, initial_fetch_timeout: 0s}}"
			}
			if fields != "" {
				resources = append(resources, fmt.Sprintf(typed, resource.ClusterType, fields))
			}
			prefix := rapid.SampledFrom([]string{name, name, name, "a", ""}).Draw(t, "prefix")
			routes = append(routes, fmt.Sprintf("{match: {prefix: /%s}, route: {cluster: %s}}", prefix, name))
		}
		tables := []string{"one", "two"}
		for _, table := range tables {
			list := strings.Join(rapid.Permutation(routes).Draw(t, "routes"), ",")
			resources = append(resources, fmt.Sprintf(typed, resource.RouteType, "name: "+table+`, virtual_hosts: [{name: all, domains: ["*"], routes: [`+list+"]}]"))
		}
		table := rapid.SampledFrom(tables).Draw(t, "table")
		return append(resources, listenerResource("rds: {route_config_name: "+table+", config_source: {ads: {}, initial_fetch_timeout: 0s}}"))
	})
}

func fetch(url string) string {
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: time.Minute}
	resp, err := client.Get(url)
	if err != nil {
		return err.Error()
	}
	defer resp.Body.Close()
	body, _ := io.ReadAll(resp.Body)
	return fmt.Sprintf("%d %s", resp.StatusCode, body)
}

// observedState is where requests go, and what the admin port says of clusters, less their history.
func observedState(p *proxytest.Proxy) string {
	var state []string
	for _, path := range []string{"/a", "/b", "/c", "/d", "/other"} {
		state = append(state, path+": "+fetch(p.URL("in")+path))
	}
	for page, pattern := range map[string]string{
		"/clusters": `(?m)^[a-d]::.*::(health_flags|weight)::.*`,
		"/stats":    `(?m)^(cluster\.[a-d]\.membership_(total|healthy)|cluster_manager\.(active|warming)_clusters|listener_manager\.total_listeners_warming): .*`,
		"/config_dump?resource=dynamic_active_clusters": `"(name|connect_timeout|service_name|port_value)": [^,\n]*`,
	} {
		state = append(state, page+": "+strings.Join(regexp.MustCompile(pattern).FindAllString(fetch("http://"+p.AdminAddr()+page), -1), "\n"))
	}
	slices.Sort(state)
	return strings.Join(state, "\n")
}

func TestAnySequenceOfUpdatesEndsAsItsLastSnapshotDoesAlone(t *testing.T) {
	var ports []int
	for i := range 3 {
		upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "upstream ", i) }))
		t.Cleanup(upstream.Close)
		ports = append(ports, upstream.Listener.Addr().(*net.TCPAddr).Port)
	}
	histories := rapid.SliceOfN(meshSnapshots(ports), 3, 8)
	for _, protocol := range []string{"GRPC", "DELTA_GRPC"} {
		for seed := range 6 {
			t.Run(fmt.Sprint(protocol, "/seed", seed), func(t *testing.T) {
				t.Parallel()
				history, plane := histories.Example(seed), startControlPlane(t)
				plane.set(t, "0", history[0]...)
				updated := proxytest.Start(t, plane.bootstrap(protocol))
				updated.WaitReady()
				for i, snapshot := range history[1:] {
					// The next comes as soon as this one's own cluster has, and so meets others that are still warming.
					mark := fmt.Sprint("mark", i)
					plane.set(t, mark, append(snapshot, clusterResource(mark, ports[0]))...)
					updated.WaitForStat("cluster."+mark+".membership_total", 1)
				}

				fresh := proxytest.Start(t, plane.bootstrap(protocol))
				fresh.WaitReady()
				want := observedState(fresh)
				wantContains(t, want, "cluster_manager.warming_clusters: 0")
				for deadline := time.Now().Add(updated.Timeout); observedState(updated) != want; time.Sleep(20 * time.Millisecond) {
					if time.Now().After(deadline) {
						t.Fatalf("after %d snapshots:\n%s\n\nafter the last alone:\n%s", len(history), observedState(updated), want)
					}
				}
			})
		}
	}
}
