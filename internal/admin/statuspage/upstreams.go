package statuspage

import (
	"cmp"
	"slices"

	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
)

// Upstream is a cluster, or all those of a short file's entry. Its counts are those of its present endpoints.
type Upstream struct {
	Name      string    `json:"name"`
	Condition Condition `json:"condition"`
	Endpoints int       `json:"endpoints"`
	Healthy   int       `json:"healthy"`
	// Unhealthy names the first few other endpoints, each with what is wrong.
	Unhealthy       []string `json:"unhealthy,omitempty"`
	Requests        uint64   `json:"requests"`
	Errors          uint64   `json:"errors"`
	Connections     uint64   `json:"open_connections"`
	ConnectFailures uint64   `json:"connect_failures"`
}

// Diagnosis returns an endpoint's address, and what is wrong with it or "".
type Diagnosis func(*adminv3.HostStatus) (address, fault string)

// Upstreams adds up the clusters that have one title, and leaves out those that have none.
func Upstreams(clusters *adminv3.Clusters, title func(cluster string) string, diagnose Diagnosis) (list []Upstream) {
	places := make(map[string]int)
	for _, cluster := range clusters.GetClusterStatuses() {
		name := title(cluster.GetName())
		if name == "" {
			continue
		}
		if _, known := places[name]; !known {
			places[name], list = len(list), append(list, Upstream{Name: name, Condition: Idle})
		}
		for _, host := range cluster.GetHostStatuses() {
			list[places[name]].add(host, diagnose)
		}
	}
	slices.SortFunc(list, func(a, b Upstream) int { return cmp.Compare(a.Name, b.Name) })
	return list
}

func (u *Upstream) add(host *adminv3.HostStatus, diagnose Diagnosis) {
	const mostNamed = 5
	counts := make(map[string]uint64)
	for _, metric := range host.GetStats() {
		counts[metric.GetName()] = metric.GetValue()
	}
	u.Endpoints++
	u.Requests += counts["rq_total"]
	u.Errors += counts["rq_error"]
	u.Connections += counts["cx_active"]
	u.ConnectFailures += counts["cx_connect_fail"]

	address, fault := diagnose(host)
	// Without health checks, an endpoint counts as healthy whatever happens.
	if failed := counts["cx_connect_fail"]; fault == "" && failed > 0 && failed >= counts["cx_total"] && counts["rq_success"] == 0 {
		fault = "every connection has failed"
	}
	if fault == "" {
		u.Healthy++
	} else if len(u.Unhealthy) < mostNamed {
		u.Unhealthy = append(u.Unhealthy, address+": "+fault)
	}
	switch u.Healthy {
	case u.Endpoints:
		u.Condition = OK
	case 0:
		u.Condition = Failing
	default:
		u.Condition = Degraded
	}
}
