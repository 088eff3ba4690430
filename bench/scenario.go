package main

import (
	"fmt"
	"regexp"
	"strconv"
	"time"
)

const replySize = 1024

// scenario is a kind of load.
type scenario struct {
	name string
	tls  bool
	// command returns the load generator's command line.
	command func(address string, duration time.Duration) []string
	// count returns how many requests its output reports, or why the run is void.
	count func(output string) (int, error)
}

var scenarios = []scenario{
	{
		name: "h1",
		command: func(address string, duration time.Duration) []string {
			return []string{"wrk", "-t1", "-c64", "-d", seconds(duration), "http://" + address + "/"}
		},
		count: countWrk,
	},
	{
		name: "h2",
		tls:  true,
		command: func(address string, duration time.Duration) []string {
			// One cipher for all, since each server would otherwise pick its favourite.
			return []string{"h2load", "-t1", "-c8", "-m16", "--tls13-ciphers=TLS_AES_128_GCM_SHA256", "-D", seconds(duration), "https://" + address + "/"}
		},
		count: countH2load,
	},
}

func seconds(d time.Duration) string { return strconv.Itoa(int(d.Seconds())) }

func countWrk(output string) (int, error) {
	total := numbers(`(\d+) requests in`, output)
	if total == nil || total[0] == 0 || regexp.MustCompile(`Non-2xx|Socket errors`).MatchString(output) {
		return 0, fmt.Errorf("wrk saw wrong replies:\n%s", output)
	}
	return total[0], nil
}

func countH2load(output string) (int, error) {
	total := numbers(`(?s)protocol: h2\n.* (\d+) succeeded, 0 failed, 0 errored, 0 timeout.* 0 3xx, 0 4xx, 0 5xx.*\((\d+)\) data`, output)
	if total == nil || total[0] == 0 || total[1] < total[0]*replySize {
		return 0, fmt.Errorf("h2load saw wrong replies:\n%s", output)
	}
	return total[0], nil
}

// numbers returns the groups of pattern's first match in text, or nil.
func numbers(pattern, text string) (found []int) {
	match := regexp.MustCompile(pattern).FindStringSubmatch(text)
	for i := 1; i < len(match); i++ {
		n, _ := strconv.Atoi(match[i])
		found = append(found, n)
	}
	return found
}
