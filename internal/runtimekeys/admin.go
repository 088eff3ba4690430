package runtimekeys

import (
	"errors"
	"maps"
	"slices"

	runtimev3 "github.com/envoyproxy/go-control-plane/envoy/service/runtime/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/document"
)

// Modify sets keys in the admin layer to values in YAML, and removes those whose value is
// empty. After an error nothing has changed. It takes the discovery client's lock.
func (st *Store) Modify(changes map[string]string) (err error) {
	if st.admin == nil {
		return errors.New("there is no admin layer; add one to layered_runtime, as {name: admin, admin_layer: {}}")
	}
	st.ctx.Discovery.Update(func() {
		err = st.replace(st.admin, &runtimev3.Runtime{Name: st.admin.name}, func(s compile.Scope) entries {
			return st.admin.entries.modified(s, changes)
		})
	})
	return err
}

func (e entries) modified(s compile.Scope, changes map[string]string) entries {
	fresh := make(entries, len(e)+len(changes))
	maps.Copy(fresh, e)
	for _, key := range slices.Sorted(maps.Keys(changes)) {
		text := changes[key]
		if text == "" {
			delete(fresh, key)
		} else if value, ok := document.DecodeValue(text); ok {
			fresh[key] = entry{value, text}
		} else {
			s.Key(key).Fail("the text is not a YAML value", "write it like 25 or {numerator: 25, denominator: TEN_THOUSAND}")
		}
	}
	for _, key := range slices.Sorted(maps.Keys(fresh)) {
		noteBuiltIn(s, key)
	}
	return fresh
}

// Page is the admin port's /runtime, ready for encoding/json.
type Page struct {
	Layers  []string             `json:"layers"`
	Entries map[string]PageEntry `json:"entries"`
}

// PageEntry is one key: its value in each layer, or "", and the one that applies.
type PageEntry struct {
	LayerValues []string `json:"layer_values"`
	FinalValue  string   `json:"final_value"`
}

// Page returns every key of every layer.
func (st *Store) Page() Page {
	st.mu.Lock()
	defer st.mu.Unlock()
	page := Page{Layers: make([]string, len(st.layers)), Entries: make(map[string]PageEntry, len(st.merged))}
	for key, final := range st.merged {
		page.Entries[key] = PageEntry{LayerValues: make([]string, len(st.layers)), FinalValue: final.text}
	}
	for i, l := range st.layers {
		page.Layers[i] = l.name
		for key, e := range l.entries {
			page.Entries[key].LayerValues[i] = e.text
		}
	}
	return page
}
