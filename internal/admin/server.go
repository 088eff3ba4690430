package admin

import (
	"encoding/json"
	"net/http"
	"runtime/metrics"
	"time"

	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/version"
)

func (h *handler) serveServerInfo(w http.ResponseWriter, _ query) *refusal {
	uptime := durationpb.New(time.Since(h.source.Started).Truncate(time.Second))
	commandLine := redactedCopy(h.source.CommandLine)
	if commandLine.GetConfigYaml() != "" {
		// It is in /config_dump, where its secrets can be told from the rest.
		commandLine.ConfigYaml = redacted
	}
	return writeFullJSON(w, &adminv3.ServerInfo{
		Version:            version.String(),
		State:              h.source.State().Proto(),
		UptimeCurrentEpoch: uptime,
		UptimeAllEpochs:    uptime,
		HotRestartVersion:  "disabled",
		CommandLineOptions: commandLine,
		Node:               redactedCopy(h.source.Node),
	})
}

func (h *handler) serveCertificates(w http.ResponseWriter, _ query) *refusal {
	return writeFullJSON(w, h.source.Certificates())
}

func (h *handler) serveRuntime(w http.ResponseWriter, _ query) *refusal {
	page := h.source.Runtime()
	// A layer holds whatever its author likes, and /config_dump hides the same keys.
	for key, entry := range page.Entries {
		page.Entries[key] = redactRuntimeEntry(key, entry)
	}
	compact, err := json.Marshal(page)
	return writeIndented(w, compact, err)
}

func redactRuntimeEntry(key string, entry runtimekeys.PageEntry) (shown runtimekeys.PageEntry) {
	show := func(value string) string {
		isSetting := value == "" || value == "true" || value == "false" || json.Unmarshal([]byte(value), new(float64)) == nil
		if suggestsCredential(key) && !isSetting || looksLikeCredential(value) {
			return redacted
		}
		return redactProse(value)
	}
	shown.FinalValue = show(entry.FinalValue)
	for _, value := range entry.LayerValues {
		shown.LayerValues = append(shown.LayerValues, show(value))
	}
	return shown
}

func serveMemory(w http.ResponseWriter, _ query) *refusal { return writeFullJSON(w, Memory()) }

// Memory gives the Go runtime's figures under the names of Envoy's allocator. They are the whole process's.
func Memory() *adminv3.Memory {
	var samples []metrics.Sample
	for _, class := range []string{"heap/objects", "heap/unused", "heap/free", "heap/released", "total"} {
		samples = append(samples, metrics.Sample{Name: "/memory/classes/" + class + ":bytes"})
	}
	metrics.Read(samples)
	size := func(i int) uint64 { return samples[i].Value.Uint64() }
	objects, unused, free, released, total := size(0), size(1), size(2), size(3), size(4)
	return &adminv3.Memory{
		Allocated:          objects,
		HeapSize:           objects + unused + free + released,
		PageheapFree:       free,
		PageheapUnmapped:   released,
		TotalPhysicalBytes: total - released,
	}
}
