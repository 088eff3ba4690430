package stats

import (
	"strconv"
	"sync"
)

// StatusClasses counts responses as NAME_2xx and the like.
type StatusClasses [5]*Counter

// StatusClasses returns the counters for a name such as "downstream_rq".
func (s Scope) StatusClasses(name string) *StatusClasses {
	var classes StatusClasses
	for i := range classes {
		classes[i] = s.statusCounter(name, "_xx", Label{Name: "envoy_response_code_class", Value: strconv.Itoa(i + 1)}, "xx")
	}
	return &classes
}

// Count records one response.
func (c *StatusClasses) Count(status int) {
	if status >= 100 && status < 600 {
		c[status/100-1].Inc()
	}
}

// StatusCodes counts responses as NAME_200 and NAME_2xx. Each counter appears on first use.
type StatusCodes struct {
	scope    Scope
	name     string
	counters sync.Map // status → *[2]*Counter
}

// StatusCodes returns the counters for a name such as "upstream_rq".
func (s Scope) StatusCodes(name string) *StatusCodes { return &StatusCodes{scope: s, name: name} }

// Count records one response.
func (c *StatusCodes) Count(status int) {
	pair, ok := c.counters.Load(status)
	if !ok {
		pair, _ = c.counters.LoadOrStore(status, &[2]*Counter{
			c.scope.statusCounter(c.name, "", Label{Name: "envoy_response_code", Value: strconv.Itoa(status)}, ""),
			c.scope.statusCounter(c.name, "_xx", Label{Name: "envoy_response_code_class", Value: strconv.Itoa(status / 100)}, "xx"),
		})
	}
	for _, counter := range pair.(*[2]*Counter) {
		counter.Inc()
	}
}

func (s Scope) statusCounter(name, familySuffix string, label Label, nameSuffix string) *Counter {
	id := s.identity(name)
	if familySuffix == "" {
		label = labelAt(label.Name, label.Value, id.Name, len(label.Value)+1)
	} else {
		label = labelAt(label.Name, label.Value, id.Name+"_", len(label.Value))
	}
	id.Name += "_" + label.Value + nameSuffix
	id.Family += familySuffix
	id.Labels = append([]Label{label}, id.Labels...)
	return lookUp(s, &s.store.counters, id)
}
